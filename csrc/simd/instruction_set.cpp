#include "simd/instruction_set.h"

#include <algorithm>

namespace engine {

extern const InstructionSet INSTRUCTION_SETS;  // their names, from CMakeLists.txt

std::vector<InstructionSet> instruction_sets() {
    std::vector<InstructionSet> sets{INSTRUCTION_SETS};
    std::ranges::sort(sets, {}, &InstructionSet::rank);
    return sets;
}

const std::vector<Isa>& supported_isas() {
    static const std::vector<Isa> isas = [] {
        std::vector<Isa> found;
        for (const InstructionSet& set : instruction_sets())
            if (set.runs_here()) found.emplace_back(set.kernels()).name = set.name;
        return found;
    }();
    return isas;
}

}  // namespace engine
