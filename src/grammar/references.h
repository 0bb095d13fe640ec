/* Finds what a `$ref` points to, within its own document. */
#ifndef HX_GRAMMAR_REFERENCES_H
#define HX_GRAMMAR_REFERENCES_H

#include "grammar/intern.h"
#include "template/value.h"

/* Start it zeroed, but for `root`. */
typedef struct hx_document {
    const hx_value *root;
    hx_interner targets;
    bool is_bundle; /* some of its parts have an `$id` of their own */
} hx_document;

/* The value under a key, where it lies in the document, or NULL. */
const hx_value *hx_schema_field(hx_heap *h, const hx_value *schema, const char *key);

/* `reference` is a string in the document. NULL if it points to nothing there. */
const hx_value *hx_document_find(hx_heap *h, hx_document *document, const hx_value *reference);

#endif
