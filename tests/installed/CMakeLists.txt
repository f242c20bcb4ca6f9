# A user's project, built against an installed Rapt.
cmake_minimum_required(VERSION 3.24)
project(installed LANGUAGES C)
find_package(rapt 0.1 REQUIRED)
enable_testing()

foreach(library rapt rapt_static)
  add_executable(paged_${library} ../../examples/paged.c)
  add_executable(older_${library} ../c/test_older_caller.c)
  foreach(program paged_${library} older_${library})
    target_link_libraries(${program} PRIVATE rapt::${library} m)
    add_test(NAME ${program} COMMAND ${program})
  endforeach()
endforeach()
