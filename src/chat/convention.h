/* How each family of models writes its reasoning and its tool calls: a table of the markers that
 * move a reply from one part to the next. */
#ifndef HX_CHAT_CONVENTION_H
#define HX_CHAT_CONVENTION_H

#include <stdbool.h>

/* Each is one bit, so that a rule can apply in several. */
typedef enum hx_part {
    HX_PART_START = 1 << 0, /* before any text, or straight after reasoning or a call */
    HX_PART_CONTENT = 1 << 1,
    HX_PART_REASONING = 1 << 2,
    HX_PART_HEADER = 1 << 3,   /* of a framed message: its channel, recipient or author */
    HX_PART_ENVELOPE = 1 << 4, /* JSON objects that each hold a name and arguments */
    HX_PART_NAME = 1 << 5,

    /* These follow a call's name. */
    HX_PART_JSON = 1 << 6,
    HX_PART_GAP = 1 << 7, /* text between markers, which means nothing */
    HX_PART_KEY = 1 << 8,
    HX_PART_VALUE = 1 << 9,
    HX_PART_BARE = 1 << 10,   /* Gemma's notation: JSON without quotes around keys */
    HX_PART_QUOTED = 1 << 11, /* a string in it */
} hx_part;

enum { HX_PARTS_OF_ARGUMENTS = -HX_PART_JSON };

/* The longest marker wins. A marker that is just `{` or `(` is also part of the text that follows.
 */
typedef struct hx_rule {
    int from;
    const char *marker;
    hx_part to;
} hx_rule;

typedef enum hx_id_style { HX_IDS_AS_GIVEN, HX_IDS_OF_NINE, HX_IDS_BY_NAME } hx_id_style;

/* How a reply is written where each of its parts is a message with a header. */
typedef struct hx_framing {
    const char *before_reasoning, *before_content;
    const char *next;         /* ends a message and begins another */
    const char *next_content; /* the same, up to the content */
    const char *start;        /* of the first message, if a template may leave that to the model */
    const char *end;          /* of the last, if the end token is not enough */
    bool ends_with_content;   /* so no call may follow that */
} hx_framing;

typedef struct hx_convention {
    const char *name;
    const char *signs[2]; /* text by which a template shows that it uses this convention */
    const hx_rule *reasoning;
    const hx_rule *calls; /* NULL if the family has none. Tables end with a zero rule. */
    const hx_rule *slips; /* what models write by mistake, or NULL. It opens only known tools. */
    const hx_framing *framing; /* or NULL */
    bool has_reasoning_parts;  /* its templates may take reasoning as a part of the content */
    bool values_on_own_lines;
    bool only_known_names; /* where a call has no marker, and looks like any other JSON */
    hx_id_style ids;

    /* For templates that leave earlier calls out: what goes around a call's JSON. */
    const char *replay[2];

    /* For templates that leave the tools out: how to tell the model to call one. */
    const char *instructions;
} hx_convention;

const hx_convention *hx_convention_of(const char *template_source);

/* The first marker of its reasoning that leads to a part, or NULL. */
const char *hx_reasoning_marker(const hx_convention *convention, hx_part to);

#endif
