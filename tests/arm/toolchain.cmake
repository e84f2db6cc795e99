set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)

# The kernels are optimized as in a release. To save time, the rest is compiled lightly and many files at once.
set(CMAKE_CXX_FLAGS "-O1 -DNDEBUG" CACHE STRING "")
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
file(GLOB kernels ${CMAKE_CURRENT_LIST_DIR}/../../csrc/simd/*.cpp)
set_source_files_properties(${kernels} PROPERTIES COMPILE_FLAGS -O3)
