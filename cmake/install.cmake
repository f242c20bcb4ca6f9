# What `cmake --install` gives a C user: both libraries, the headers, a CMake package and a pkg-config file.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# The ABI only grows, so the soname stays.
set_target_properties(rapt PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
add_library(rapt_static STATIC $<TARGET_OBJECTS:rapt_objects>)
set_target_properties(rapt_static PROPERTIES OUTPUT_NAME rapt LINKER_LANGUAGE C)
target_link_libraries(rapt_static INTERFACE ${system_libraries})

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/rapt)
install(TARGETS rapt rapt_static EXPORT rapt INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/rapt TYPE INCLUDE)
install(EXPORT rapt NAMESPACE rapt:: FILE rapt-config.cmake DESTINATION ${package})
write_basic_package_version_file(rapt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/rapt-config-version.cmake DESTINATION ${package})

# Relative to the file itself, so that `cmake --install --prefix` and a moved installation work.
file(RELATIVE_PATH includes ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM system_libraries REPLACE "^([^/-].*)$" "-l\\1" OUTPUT_VARIABLE flags)
list(TRANSFORM flags REPLACE "^(/.*)/lib([^/]*)\\.so$" "-L\\1 -l\\2") # a static link takes the archive beside it
list(JOIN flags " " flags)
set(libs_rapt "-L\${libdir} -Wl,-rpath,\${libdir} -lrapt")
set(libs_rapt-static "\${libdir}/librapt.a ${flags}")
foreach(name rapt rapt-static)
  set(libs ${libs_${name}})
  configure_file(cmake/rapt.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
