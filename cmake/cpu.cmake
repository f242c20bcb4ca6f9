# The cpu provider. Only an instruction set's own file is compiled for it, so the library runs on any processor.

target_sources(rapt_objects PRIVATE
  src/cpu/attention.c src/cpu/isa.c src/cpu/lightning.c src/cpu/panels.c src/cpu/provider.c src/cpu/rows.c
  src/cpu/quota.c src/cpu/stream.c src/cpu/threads.c src/cpu/simd/portable.c)

function(add_instruction_set name)
  target_sources(rapt_objects PRIVATE src/cpu/simd/${name}.c)
  set_source_files_properties(src/cpu/simd/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 ${avx512})
  include(CheckCCompilerFlag)
  check_c_compiler_flag(-mamx-bf16 RAPT_COMPILER_HAS_AMX)
  if(RAPT_COMPILER_HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_instruction_set(avx512bf16 ${avx512} -mavx512bf16)
    add_instruction_set(amx ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
    target_compile_definitions(rapt_objects PRIVATE RAPT_MATRIX_UNITS=1)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

find_package(OpenMP COMPONENTS C)
if(OpenMP_C_FOUND)
  target_link_libraries(rapt_objects PRIVATE OpenMP::OpenMP_C)
  list(APPEND system_libraries ${OpenMP_C_LIBRARIES})
else()
  message(WARNING "No OpenMP: the cpu provider uses one thread unless the host supplies a pool")
endif()
