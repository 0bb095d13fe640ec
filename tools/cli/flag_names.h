/* The libraries' errors name fields, such as `context`. The program's users know those as flags. */
#ifndef HX_CLI_FLAG_NAMES_H
#define HX_CLI_FLAG_NAMES_H

/* hx_last_error(), with flags in the place of fields. It lasts until this thread's next call. */
const char *hx_error_with_flags(void);

#endif
