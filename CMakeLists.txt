cmake_minimum_required(VERSION 3.24)
file(STRINGS include/rapt/rapt.h version_line REGEX "define RAPT_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(rapt VERSION ${version} LANGUAGES C)

option(RAPT_CUDA "Build the cuda provider if nvcc is found" ON)
option(RAPT_PYTHON "Build the Python binding" OFF)
option(RAPT_TESTS "Build the C tests and examples" OFF)
option(RAPT_SANITIZE "Build with ASan and UBSan" OFF)
option(RAPT_STRICT "Fail on warnings, and on a tuned kernel that spills" OFF)
set(RAPT_CUDA_ARCHITECTURES "" CACHE STRING "Such as 80;90a. Default: this machine's GPUs, or 80 and 90a")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wno-unknown-pragmas;-Wno-unused-value;-Wno-missing-field-initializers>")
if(RAPT_STRICT)
  add_compile_options($<$<COMPILE_LANGUAGE:C>:-Werror>)
endif()
if(RAPT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-fsanitize=address,undefined;-fno-sanitize-recover=all;-g>")
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(rapt SHARED
  src/core/attention.c src/core/checker.c src/core/device.c src/core/dispatch.c src/core/error.c
  src/core/merge.c src/core/operands.c src/core/overlap.c src/core/values.c src/core/write_cache.c
  src/core/job.c src/core/lightning.c src/core/mirror.c src/core/needs.c src/core/plugins.c src/core/registry.c
  src/core/softmax.c src/reference/lightning.c src/reference/reference.c
  src/cpu/attention.c src/cpu/panels.c src/cpu/provider.c src/cpu/rows.c src/cpu/stream.c src/cpu/threads.c
  src/cpu/lightning.c src/cpu/simd/portable.c)
target_include_directories(rapt PUBLIC include PRIVATE src)
find_package(Threads REQUIRED)
target_link_libraries(rapt PRIVATE m Threads::Threads ${CMAKE_DL_LIBS})
if(NOT APPLE)
  target_link_options(rapt PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(rapt PRIVATE src/cpu/simd/avx2.c)
  set_source_files_properties(src/cpu/simd/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

find_package(OpenMP COMPONENTS C)
if(OpenMP_C_FOUND)
  target_link_libraries(rapt PRIVATE OpenMP::OpenMP_C)
else()
  message(WARNING "No OpenMP: the cpu provider uses one thread unless the host supplies a pool")
endif()

if(RAPT_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(RAPT_CUDA AND CMAKE_CUDA_COMPILER)
  include(cmake/cuda.cmake)
else()
  target_sources(rapt PRIVATE src/core/no_cuda.c)
endif()

if(RAPT_PYTHON)
  include(cmake/python.cmake)
endif()

if(RAPT_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
