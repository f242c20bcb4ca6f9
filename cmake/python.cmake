# The Python binding. It links to neither Python nor torch; tvm_ffi's symbols are in the process before it loads.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
foreach(query includedir dlpack-includedir)
  execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --${query}
                  OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND ffi_includes ${directory})
endforeach()

add_library(rapt_binding MODULE python/binding/arguments.c python/binding/aten.c python/binding/functions.c
            python/binding/operators.c)
target_include_directories(rapt_binding SYSTEM PRIVATE ${ffi_includes})
target_link_libraries(rapt_binding PRIVATE rapt)
if(APPLE)
  target_link_options(rapt_binding PRIVATE LINKER:-undefined,dynamic_lookup)
endif()
set_target_properties(rapt_binding PROPERTIES SUFFIX .so INSTALL_RPATH $<IF:$<BOOL:${APPLE}>,@loader_path,$ORIGIN>)
install(TARGETS rapt rapt_binding DESTINATION rapt/lib)
install(DIRECTORY include providers DESTINATION rapt/lib)
install(FILES bench/workloads.toml bench/recorded-h100.json DESTINATION rapt/lib)
