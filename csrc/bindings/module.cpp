#include <omp.h>

#include "bindings/arrays.h"
#include "simd/instruction_set.h"

namespace engine {

void execute(std::span<const Operation> operations, const ThreadPlan& plan, std::vector<Index>* task_counts) {
    thread_local Context context;  // OpenMP keeps a pool for each calling thread, and this holds that pool's scratch
    const nb::gil_scoped_release released;
    context.team.task_counts = task_counts;
    context.run(operations, plan);
}

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // an engine may well be alive when the interpreter exits

    nb::enum_<Type>(module, "Type")
        .value("float32", F32)
        .value("float16", F16)
        .value("bfloat16", BF16)
        .value("int8", INT8)
        .value("fp8_e4m3", FP8);
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::silu)
        .value("gelu", Activation::gelu)
        .value("gelu_tanh", Activation::gelu_tanh)
        .value("identity", Activation::identity)
        .value("sigmoid", Activation::sigmoid)
        .value("relu", Activation::relu);

    nb::class_<Isa>(module, "Isa").def_ro("name", &Isa::name);
    nb::list names;
    for (const InstructionSet& set : instruction_sets()) names.append(set.name);
    module.attr("ISA_NAMES") = nb::tuple(names);
    module.def("supported_isas", [] {
        nb::list isas;
        for (const Isa& isa : supported_isas()) isas.append(nb::cast(&isa, nb::rv_policy::reference));
        return isas;
    });

    nb::class_<Recording>(module, "Recording")
        .def("extend",
             [](Recording& self, Recording more) {
                 std::ranges::move(more.operations, std::back_inserter(self.operations));
                 std::ranges::move(more.arrays, std::back_inserter(self.arrays));
             })
        .def("run", [](const Recording& self, const ThreadPlan& plan) { execute(self.operations, plan); })
        .def("count_tasks", [](const Recording& self, const ThreadPlan& plan) {
            std::vector<Index> counts;
            execute(self.operations, plan, &counts);
            return counts;
        });

    nb::class_<Crew>(module, "Crew").def(nb::init<int, int, std::vector<int>, std::vector<int>>());
    nb::class_<ThreadPlan>(module, "ThreadPlan").def(nb::init<std::vector<Crew>>());
    module.def("openmp_places", [] {
        std::vector<std::vector<int>> places;
        for (int place = 0; place < omp_get_num_places(); place++)
            omp_get_place_proc_ids(place, places.emplace_back(omp_get_place_num_procs(place)).data());
        return places;
    });
    module.def("release_threads", [] { omp_pause_resource_all(omp_pause_soft); });

    bind_kernels(module);
    bind_attention(module);
    bind_experts(module);
    bind_low_rank(module);
    bind_recurrent(module);
    bind_sampling(module);
}

}  // namespace engine
