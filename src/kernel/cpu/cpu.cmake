hx_add_folders(hexpert_kernels kernel/cpu)
