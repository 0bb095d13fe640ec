/* Which tokens begin and end a text, and which are never drawn. */
#ifndef HX_TEXT_ROLES_H
#define HX_TEXT_ROLES_H

#include "base/status.h"
#include "gguf/gguf.h"

struct hx_vocabulary;

typedef struct hx_roles {
    int32_t bos; /* these two are -1 where there is none */
    int32_t unknown;
    bool *is_end; /* for each token */
    int32_t *suppressed;
    int64_t suppressed_count;
} hx_roles;

/* Fills the roles of a vocabulary that has its spellings and kinds. Markers that the file types as
 * text become control tokens. */
hx_status hx_roles_load(struct hx_vocabulary *vocabulary, const hx_gguf *file);

#endif
