/* Where validators disagree, as on leap seconds, a pattern allows only what all of them accept. */
#include "grammar/formats.h"

#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"

#define SPAN "\\d{1,9}"
#define HOURS "T(" SPAN "H(" SPAN "M(" SPAN "S)?)?|" SPAN "M(" SPAN "S)?|" SPAN "S)"
#define DAYS "(" SPAN "Y(" SPAN "M(" SPAN "D)?)?|" SPAN "M(" SPAN "D)?|" SPAN "D)"

#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define HOST LABEL "(\\." LABEL ")*"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")+"

#define HEX "[0-9a-fA-F]"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define AFTER(count) "(" GROUP ":){" #count "}:"
#define IPV6                                                                                       \
    "(" GROUP ":){7}" GROUP "|::" GROUPS(6) "|" AFTER(1) GROUPS(5) "|" AFTER(2)                    \
        GROUPS(4) "|" AFTER(3) GROUPS(3) "|" AFTER(4) GROUPS(2) "|" AFTER(5)                       \
            GROUPS(1) "|" AFTER(6) GROUPS(0) "|" AFTER(7) "|::([fF]{4}:)?" IPV4

#define URI_CHAR(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "//(" URI_CHAR(":") "*@)?" URI_CHAR("") "*(:\\d*)?(/" URI_CHAR(":@/") "*)?"
#define QUERY "(\\?" URI_CHAR(":@/?") "*)?(#" URI_CHAR(":@/?") "*)?"
#define PATH "/?(" URI_CHAR(":@") URI_CHAR(":@/") "*)?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:(" AUTHORITY "|" PATH ")" QUERY
#define RELATIVE_PATH                                                                              \
    URI_CHAR("@") "+(/" URI_CHAR(":@/") "*)?|/(" URI_CHAR(":@") URI_CHAR(":@/") "*)?"
#define URI_REFERENCE URI "|(" AUTHORITY "|" RELATIVE_PATH ")?" QUERY

#define POINTER "(/([^~/]|~[01])*)*"

static const hx_string_format FORMATS[] = {
    {"date", DATE, 0},
    {"time", TIME, 0},
    {"date-time", DATE "T" TIME, 0},
    {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" SPAN "W)", 0},
    {"email", EMAIL, 254},
    {"idn-email", EMAIL, 254},
    {"hostname", HOST, 253},
    {"idn-hostname", HOST, 253},
    {"ipv4", IPV4, 0},
    {"ipv6", IPV6, 0},
    {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}", 0},
    {"uri", URI, 0},
    {"iri", URI, 0},
    {"uri-reference", URI_REFERENCE, 0},
    {"iri-reference", URI_REFERENCE, 0},
    {"uri-template", "([\\w.~!$&()*+,;=:@/?#-]|%" HEX HEX "|\\{[+#./;?&]?\\w+\\*?(,\\w+\\*?)*\\})*",
     0},
    {"json-pointer", POINTER, 0},
    {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")", 0},
    {"regex", NULL, 0},
};

const hx_string_format *hx_string_format_named(hx_str name) {
    for (size_t i = 0; i < HX_COUNT_OF(FORMATS); i++) {
        if (hx_str_is(name, FORMATS[i].name)) {
            return &FORMATS[i];
        }
    }
    return NULL;
}
