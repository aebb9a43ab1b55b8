find_package(GTest REQUIRED)
include(GoogleTest)

# Each foo_test.cpp sits beside its foo.cpp.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/harness/*_test.cpp
  ${PROJECT_SOURCE_DIR}/optimized/*_test.cpp ${PROJECT_SOURCE_DIR}/reference/*_test.cpp)
twinstep_sources(support_sources FOLDERS ${CMAKE_CURRENT_SOURCE_DIR})

add_executable(twinstep_tests ${support_sources} ${test_sources})
target_link_libraries(twinstep_tests PRIVATE
  twinstep_harness twinstep::optimized GTest::gmock GTest::gtest_main)
target_compile_definitions(twinstep_tests PRIVATE
  TWINSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}" TWINSTEP_PROGRAM="$<TARGET_FILE:twinstep>")
# The time goes into the code under test, and optimizing the tests would double their build.
target_compile_options(twinstep_tests PRIVATE -O0)
target_precompile_headers(twinstep_tests PRIVATE <ci/setup/cmake/pch.h> <gmock/gmock.h>)
twinstep_compile_together(twinstep_tests "harness/(cli|input|judge|timing)|[a-z]+")
# It defines CUDA's words as macros.
set_property(SOURCE ${PROJECT_SOURCE_DIR}/optimized/backend/emulated/grid_test.cpp
  PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
add_dependencies(twinstep_tests twinstep)
gtest_discover_tests(twinstep_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
set_target_properties(twinstep_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(TWINSTEP_BENCHMARKS)
  set(once --benchmark_dry_run)
  if(benchmark_VERSION VERSION_LESS 1.9.1)
    set(once --benchmark_min_time=0)
  endif()
  add_test(NAME Benchmarks.AllRun COMMAND twinstep_benchmarks ${once})
endif()

add_executable(own_loop ${PROJECT_SOURCE_DIR}/optimized/example/own_loop.cpp)
target_link_libraries(own_loop PRIVATE twinstep::optimized)
target_compile_options(own_loop PRIVATE -O0)
add_test(NAME Library.TheExampleLearns COMMAND own_loop)

# See optimized/collectives/gloo.cpp. The mangled prefixes are those of names, vtables and type_info.
add_test(NAME Gloo.NoSymbolOfItsOwnIsUsed
  COMMAND ${CMAKE_NM} --undefined-only $<TARGET_FILE:twinstep_optimized>)
set_tests_properties(Gloo.NoSymbolOfItsOwnIsUsed PROPERTIES
  PASS_REGULAR_EXPRESSION "ProcessGroupGloo" FAIL_REGULAR_EXPRESSION " _Z(T[VIS])?NK?4gloo")

add_test(NAME Matrix.EveryPairOfSettingsPassesOnRealProcesses
  COMMAND ${CMAKE_COMMAND} -E env TWINSTEP_PROGRAM=$<TARGET_FILE:twinstep>
          ${PROJECT_SOURCE_DIR}/ci/checks/matrix --pairwise)

# The few that ci/gpu runs on a GPU, and ci/checks/sanitize under the thread sanitizer.
list(FILTER test_sources INCLUDE REGEX "/(conformance|costs|grid|host_queues|ordering|overlapped_update)_test.cpp$")
add_executable(twinstep_device_tests EXCLUDE_FROM_ALL fixtures.cpp thread_ranks.cpp
  conformance/operations.cpp conformance/optimizer_step.cpp conformance/trial.cpp ${test_sources})
target_link_libraries(twinstep_device_tests PRIVATE twinstep_harness GTest::gmock GTest::gtest_main)
target_compile_definitions(twinstep_device_tests PRIVATE TWINSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(twinstep_device_tests PRIVATE -O0)
set_target_properties(twinstep_device_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(TWINSTEP_SANITIZERS MATCHES "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # Coverage only of the readers, since it slows whatever has it.
  file(GLOB readers ../io/*.cpp ../input/data/*.cpp ../../optimized/checkpoint/*.cpp)
  set(owners TARGET_DIRECTORY twinstep_core twinstep_optimized)
  set_property(SOURCE ${readers} ${owners} APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  # clang takes no precompiled header that lacks that flag.
  set_property(SOURCE ${readers} ${owners} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
  foreach(source harness/io/safetensors harness/input/data/data optimized/checkpoint/checkpoint)
    cmake_path(GET source FILENAME reader)
    add_executable(fuzz_${reader} ${PROJECT_SOURCE_DIR}/${source}_fuzz.cpp)
    target_link_libraries(fuzz_${reader} PRIVATE twinstep_optimized twinstep_harness -fsanitize=fuzzer)
  endforeach()
endif()
