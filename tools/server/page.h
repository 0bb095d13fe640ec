/* The files of tools/page, which the build makes into a table. */
#ifndef HX_SERVER_PAGE_H
#define HX_SERVER_PAGE_H

#include <stddef.h>

typedef struct hx_page_file {
    const char *name; /* NULL ends the table */
    const unsigned char *bytes;
    size_t size;
} hx_page_file;

extern const hx_page_file hx_page_files[];

#endif
