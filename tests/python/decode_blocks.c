/* Lets test_formats.py reach the decoders. `decode_blocks NAME` turns the blocks on its input into
 * float32; with no name, it lists each format's name, number, values and bytes. */
#include <stdio.h>
#include <string.h>

#include "format/format.h"

static int decode_input(const hx_format *format) {
    float block[HX_MAX_BLOCK_VALUES];
    float values[HX_MAX_BLOCK_VALUES];
    while (fread(block, (size_t)format->block_bytes, 1, stdin) == 1) {
        hx_decode(format->type, block, values, format->block_values);
        fwrite(values, sizeof *values, (size_t)format->block_values, stdout);
    }
    return fflush(stdout) != 0;
}

int main(int argc, char **argv) {
    for (const hx_format *format = hx_formats; format < hx_formats + hx_format_count; format++) {
        if (argc == 1) {
            printf("%s %d %d %d\n", format->name, format->type, format->block_values,
                   format->block_bytes);
        } else if (strcmp(argv[1], format->name) == 0) {
            return decode_input(format);
        }
    }
    return argc == 1 ? 0 : 2;
}
