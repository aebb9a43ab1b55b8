# `cmake --install` and the CPack archive. The layout is fixed: the program finds its scenarios and
# Python packages in ../share/twinstep (harness/io/process/places.cpp). The wheel takes the
# component `program`.
include(CMakePackageConfigHelpers)

# LibTorch and the small libraries are not copied. They are looked for beside ours, and then where
# the build found them.
set_target_properties(twinstep twinstep_public PROPERTIES
  INSTALL_RPATH "$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON
  BUILD_WITH_INSTALL_RPATH ON) # else the path is padded with empty entries, which mean the working folder
install(TARGETS twinstep DESTINATION bin COMPONENT program)
install(TARGETS twinstep_public EXPORT twinstepTargets LIBRARY DESTINATION lib FILE_SET HEADERS)

install(EXPORT twinstepTargets NAMESPACE twinstep:: DESTINATION lib/cmake/twinstep)
configure_file(ci/setup/cmake/twinstepConfig.cmake.in twinstepConfig.cmake @ONLY)
write_basic_package_version_file(twinstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ci/setup/cmake/torch.cmake ${PROJECT_BINARY_DIR}/twinstepConfig.cmake
  ${PROJECT_BINARY_DIR}/twinstepConfigVersion.cmake DESTINATION lib/cmake/twinstep)

install(DIRECTORY scenarios docs DESTINATION share/twinstep COMPONENT program)
install(DIRECTORY harness/python/twinstep harness/python/bugs reports/twinstep_reports
  DESTINATION share/twinstep/python COMPONENT program
  REGEX "(_test\\.py|/conftest\\.py|/testing|/__pycache__)$" EXCLUDE)
install(DIRECTORY optimized/example DESTINATION share/twinstep)
install(FILES README.md harness/cli/output_marks.txt DESTINATION share/twinstep COMPONENT program)
install(PROGRAMS harness/cli/spoil-earlier-outputs DESTINATION share/twinstep COMPONENT program)
install(FILES ci/setup/env/runtime.yml ci/setup/env/tools.yml DESTINATION share/twinstep)

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_FILE_NAME twinstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
include(CPack)
