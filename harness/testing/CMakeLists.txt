find_package(GTest REQUIRED)
include(GoogleTest)

# Each foo_test.cpp sits beside its foo.cpp.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/harness/*_test.cpp
  ${PROJECT_SOURCE_DIR}/optimized/*_test.cpp ${PROJECT_SOURCE_DIR}/reference/*_test.cpp)
twinstep_sources(support_sources FOLDERS ${CMAKE_CURRENT_SOURCE_DIR})

add_executable(twinstep_tests ${support_sources} ${test_sources})
target_link_libraries(twinstep_tests PRIVATE twinstep_cli GTest::gmock GTest::gtest_main)
target_compile_definitions(twinstep_tests PRIVATE
  TWINSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}" TWINSTEP_PROGRAM="$<TARGET_FILE:twinstep>")
# The time goes into the code under test, and optimizing the tests would double their build.
target_compile_options(twinstep_tests PRIVATE -O0)
target_precompile_headers(twinstep_tests PRIVATE ../contract/pch.h <gmock/gmock.h>)
add_dependencies(twinstep_tests twinstep)
gtest_discover_tests(twinstep_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
set_target_properties(twinstep_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(TWINSTEP_BENCHMARKS)
  add_test(NAME Benchmarks.AllRun COMMAND twinstep_benchmarks --benchmark_dry_run)
endif()

# See optimized/zero/gloo.cpp. The mangled prefixes are those of names, vtables and type_info.
add_test(NAME Gloo.NoSymbolOfItsOwnIsUsed
  COMMAND ${CMAKE_NM} --undefined-only $<TARGET_FILE:twinstep_optimized>)
set_tests_properties(Gloo.NoSymbolOfItsOwnIsUsed PROPERTIES
  PASS_REGULAR_EXPRESSION "ProcessGroupGloo" FAIL_REGULAR_EXPRESSION " _Z(T[VIS])?NK?4gloo")

add_test(NAME Matrix.EveryPairOfSettingsPassesOnRealProcesses
  COMMAND ${CMAKE_COMMAND} -E env TWINSTEP_PROGRAM=$<TARGET_FILE:twinstep>
          ${PROJECT_SOURCE_DIR}/ci/matrix --pairwise)
