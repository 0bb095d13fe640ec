/* Builds a list of messages in the shape of Chat Completions, which the chat templates take, from
 * the items and blocks of other protocols. Arguments are borrowed unless it says otherwise. */
#ifndef HX_API_CONVERSATION_H
#define HX_API_CONVERSATION_H

#include "api/reading.h"

/* As an index, for a field that is itself the list of parts. */
#define HX_EACH_PART SIZE_MAX

/* Turns a string or a list of parts into a message's content. Only in a tool's result may a part be
 * other than text. A fault names `field`[`index`]. */
json_t *hx_content_of(json_t *given, bool is_result, const char *field, size_t index,
                      hx_fault *fault);

/* These take `content`. */
void hx_add_message(json_t *messages, const char *role, json_t *content);
void hx_add_result(json_t *messages, json_t *call_id, json_t *content);

/* An assistant's turn is its reasoning, content and calls, in that order. Reasoning starts one, and
 * the others join the last message if it is one. They take `content` and `name`. */
void hx_add_reasoning(json_t *messages, json_t *text);
void hx_add_answer(json_t *messages, json_t *content);
void hx_add_call(json_t *messages, json_t *id, json_t *name, json_t *arguments);

/* The library would name the place of a missing string in the new list, so it is checked before. A
 * fault names `field`[`index`]. */
json_t *hx_needed_text(const json_t *item, const char *name, const char *field, size_t index,
                       hx_fault *fault);

/* Adds a function with the description and strictness of `given`, which the client has at `place`,
 * and with a schema from its member `schema_name`. It takes `name`. */
void hx_add_tool(hx_api_request *request, json_t *tools, const json_t *given, const char *place,
                 json_t *name, const char *schema_name, json_t *schema);

/* A `response_format` from an object with a type and a schema, which the client has at `place`. */
json_t *hx_response_format(hx_api_request *request, const json_t *given, const char *place);

/* A `tool_choice`. It takes `name`. */
json_t *hx_function_choice(json_t *name);

/* A tool that the client would run, but of a type that has no schema. */
void hx_refuse_built_in_tool(const json_t *tool, size_t index, hx_fault *fault);

#endif
