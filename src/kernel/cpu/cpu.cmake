hx_add_folders(hexpert_kernels_objects kernel/cpu)

# A tier is the C files of its folder, compiled against the simd.h of its BASE. A tier that is its
# own base also gets vector/, with attention in `floats` or `integers`. Nothing else gets a tier's
# instruction-set flags, so one binary runs everywhere.
function(hx_add_cpu_tier tier)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "BASE;ATTENTION" "FLAGS")
    add_library(hexpert_${tier} OBJECT)
    hx_add_folders(hexpert_${tier} kernel/cpu/${tier})
    if(NOT arg_BASE)
        set(arg_BASE ${tier})
        hx_add_folders(hexpert_${tier} kernel/cpu/vector)
        target_sources(hexpert_${tier} PRIVATE kernel/cpu/vector/attention/${arg_ATTENTION}.c)
    endif()
    target_include_directories(hexpert_${tier} PRIVATE kernel/cpu/${arg_BASE})
    target_compile_options(hexpert_${tier} PRIVATE ${arg_FLAGS})
    if(HX_SANITIZE)
        # Instrumenting the unrolled kernels would take the compiler minutes.
        target_compile_definitions(hexpert_${tier} PRIVATE HX_INSTRUMENTED)
        target_compile_options(hexpert_${tier} PRIVATE -O1 -g1 -fno-sanitize-address-use-after-scope)
    endif()
    hx_add_objects(hexpert_kernels hexpert_${tier})
endfunction()

hx_add_cpu_tier(portable ATTENTION floats)
# The fuzzers run no kernels, and a server's threads are tested best with quick ones. The other tiers
# would take minutes to compile.
if(HX_FUZZ OR (HX_SANITIZE STREQUAL thread AND NOT HX_KERNELS_ONLY))
    target_compile_options(hexpert_portable PRIVATE -fno-sanitize=all)
    target_compile_definitions(hexpert_kernels_objects PRIVATE HX_PORTABLE_ONLY)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(avx2 -mavx2 -mfma -mf16c)
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
    hx_add_cpu_tier(avx2 ATTENTION integers FLAGS ${avx2})
    hx_add_cpu_tier(avx512 ATTENTION integers FLAGS ${avx512})
    hx_add_cpu_tier(amx BASE avx512 FLAGS ${avx512} -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    hx_add_cpu_tier(neon ATTENTION floats FLAGS -march=armv8.2-a+dotprod)
    hx_add_cpu_tier(neon_i8mm BASE neon FLAGS -march=armv8.2-a+dotprod+i8mm)
endif()
