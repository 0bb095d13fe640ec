# Decides whether to build the CUDA back end and for which cards, and says what it leaves out.
# Sets HX_CUDA to ON or OFF, and HX_CUDA_TARGETS to the compute capabilities.

set(HX_CUDA_ARCHITECTURES "" CACHE STRING
    "Compute capabilities to build for, oldest first. Empty is 80, 90 and this machine's cards")

# Sets `cards` to the compute capabilities of this machine's GPUs, such as 89. WSL2 keeps
# nvidia-smi in a folder of its own.
function(hx_find_cards)
    find_program(smi nvidia-smi PATHS /usr/lib/wsl/lib NO_CACHE)
    execute_process(COMMAND ${smi} --query-gpu=compute_cap --format=csv,noheader
        OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
    if(smi AND failed)
        message(WARNING "No GPU was found, because nvidia-smi fails: ${listing}")
        set(listing "")
    endif()
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${listing}")
    string(REPLACE "." "" found "${found}")
    list(REMOVE_DUPLICATES found)
    list(SORT found COMPARE NATURAL)
    set(cards "${found}" PARENT_SCOPE)
endfunction()

# Sets `nvcc_version`, and `obstacle` to what keeps this compiler from building the back end.
function(hx_try_nvcc nvcc)
    execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
    string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" release "${banner}")
    set(nvcc_version "${CMAKE_MATCH_1}" PARENT_SCOPE)
    if(NOT release)
        set(obstacle "nvcc was not found; install the CUDA toolkit, 12.0 or later" PARENT_SCOPE)
    elseif(CMAKE_MATCH_1 VERSION_LESS 12.0)
        set(obstacle "${nvcc} is version ${CMAKE_MATCH_1}; install 12.0 or later" PARENT_SCOPE)
    endif()
endfunction()

# Sets `obstacle` if nvcc refuses the C++ compiler, as it does one that is newer than itself.
function(hx_try_host_compiler nvcc)
    string(REGEX MATCH " -.*" options "$ENV{CUDACXX}")
    separate_arguments(flags UNIX_COMMAND "${options} ${CMAKE_CUDA_FLAGS} $ENV{CUDAFLAGS}")
    foreach(compiler ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX})
        set(host -ccbin ${compiler})
    endforeach()
    execute_process(COMMAND ${nvcc} ${flags} ${host} -E -x cu /dev/null
        RESULT_VARIABLE failed ERROR_VARIABLE complaint OUTPUT_QUIET)
    if(failed)
        set(obstacle "nvcc fails; CUDAHOSTCXX=g++-12, say, gives it another compiler\n${complaint}"
            PARENT_SCOPE)
    endif()
endfunction()

# Sets `targets`. Code for 80 also serves 86 and 89, and its PTX any newer card, slowly at first.
function(hx_choose_targets nvcc cards)
    execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
    set(chosen 80 90)
    foreach(card IN LISTS cards)
        if(card LESS 80 OR card MATCHES "^(80|86|89|90)$")
            continue()
        elseif(known MATCHES "sm_${card}\n")
            list(APPEND chosen ${card})
        else()
            message(WARNING "This nvcc has no code for the GPU's sm_${card}, so the driver will "
                "compile PTX for it, for about a minute at the first start. A newer nvcc avoids that.")
        endif()
    endforeach()
    set(targets "${chosen}" PARENT_SCOPE)
endfunction()

function(hx_decide_on_cuda)
    # The toolkit leaves nvcc off the PATH. CUDACXX may have options after the program.
    find_program(HX_NVCC nvcc PATHS ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
    separate_arguments(named UNIX_COMMAND "$ENV{CUDACXX}")
    set(nvcc ${CMAKE_CUDA_COMPILER} ${named} ${HX_NVCC})
    list(GET nvcc 0 nvcc)
    hx_find_cards()
    hx_try_nvcc(${nvcc})
    if(HX_CUDA STREQUAL AUTO)
        set(HX_CUDA OFF PARENT_SCOPE)
        if(NOT cards)
            return()
        endif()
        list(GET cards -1 newest)
        if(newest LESS 80)
            set(obstacle "the GPU is an sm_${newest}, and the kernels need sm_80 or later")
        elseif(NOT obstacle)
            hx_try_host_compiler(${nvcc})
        endif()
        if(obstacle)
            message(WARNING "CUDA is left out, so hexpert will run on the CPU: ${obstacle}")
            return()
        endif()
    elseif(obstacle)
        message(FATAL_ERROR "CUDA can't be built: ${obstacle}, or build with CUDA=0.")
    endif()

    if(nvcc_version VERSION_LESS 12.1 AND NOT HX_CUDA_ARCHITECTURES MATCHES "^(8[0-9];?)+$")
        message(WARNING "nvcc 12.0 lacks st.async, so on Hopper cards decode attention and "
            "sampling go without clusters, and are slower. nvcc 12.1 or later avoids that.")
    endif()
    set(targets ${HX_CUDA_ARCHITECTURES})
    if(NOT targets)
        hx_choose_targets(${nvcc} "${cards}")
    endif()
    set(HX_CUDA ON PARENT_SCOPE)
    set(HX_CUDA_TARGETS ${targets} PARENT_SCOPE)
endfunction()

if(HX_CUDA)
    hx_decide_on_cuda()
endif()
