/* Ollama has a converter of its own, whose names and keys differ here and there from llama.cpp's.
 */
#ifndef HX_MODEL_OLLAMA_H
#define HX_MODEL_OLLAMA_H

#include "model/architecture.h"

/* Its name for an architecture, with which the keys then begin. */
typedef struct hx_ollama_alias {
    const char *name;
    const hx_architecture *architecture;
    struct {
        hx_key key;
        double value;
    } implied[2]; /* whatever the file says */
} hx_ollama_alias;

/* NULL if the file's architecture is not named by one. */
const hx_ollama_alias *hx_ollama_alias_of(const hx_gguf *file);

/* Sets `value` if the alias, which may be NULL, decides the key. */
bool hx_ollama_implies(const hx_ollama_alias *alias, hx_key key, double *value);

/* Gives tensors llama.cpp's names. */
void hx_rename_ollama_tensors(hx_gguf *file);

bool hx_is_from_ollama(const hx_gguf *file);

#endif
