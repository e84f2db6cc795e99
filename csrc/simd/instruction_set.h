// An instruction set's file defines one constant of this type. Its line in CMakeLists.txt gives the compiler's flags.
#pragma once

#include "simd/isa.h"

// Keeps a function to the instructions that every processor has, whatever its file's flags.
#if defined(__x86_64__)
#define BASELINE __attribute__((target("no-avx")))
#else
#define BASELINE
#endif

namespace engine {

// Define it `constinit`: code that initialized it would run on every processor, with the file's instructions.
struct InstructionSet {
    const char* name;
    int rank;             // of the sets that a processor runs, the highest is taken
    bool (*runs_here)();  // BASELINE
    Isa (*kernels)();     // called only if it runs here
};

// All of this build, by rising rank.
std::vector<InstructionSet> instruction_sets();
// The kernels of those that this processor runs, in the same order.
const std::vector<Isa>& supported_isas();

}  // namespace engine
