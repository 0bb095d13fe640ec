#include "cli/aliases.h"

#include <string.h>

#define ANY "*"
#define ON_OR_OFF "on|off|auto|0|1|true|false"

#define RENAMES(option) HX_ALIAS_RENAMES, option, NULL
#define SETS(option, value) HX_ALIAS_SETS, option, value
#define DEFAULT_OF(option) HX_ALIAS_SETS, option, NULL
#define NOTED(where, reason) HX_ALIAS_NOTED, where, reason
#define REFUSED(where, mend) HX_ALIAS_REFUSED, where, mend

/* Options that stand for the commands which have them. */
#define ENGINE "--device"
#define SAMPLER "--temp"
#define CHAT "--template"
#define RUN "--system"
#define SERVE "--port"

static const char FLASH[] = "flash attention is always on";
static const char FITS[] = "hexpert fits the model to the GPU by itself; --gpu-memory caps it";
static const char MAPS[] = "hexpert chooses how to load the weights";
static const char TERMINAL[] = "hexpert has one way to show a reply";

const hx_alias hx_aliases[] = {
    /* The model */
    {"-m|--model|-hf|-hfr|--hf-repo|-mu|--model-url", ANY, RENAMES("MODEL")},
    {"-hff|--hf-file", ANY, REFUSED("MODEL", "choose the file with owner/name:quant")},
    {"-hft|--hf-token", ANY, REFUSED("MODEL", "set HF_TOKEN, which other users can't see")},
    {"--offline", NULL, REFUSED("MODEL", "set HF_HUB_OFFLINE=1")},
    {"-mm|--mmproj|--image", ANY, REFUSED(ENGINE, "hexpert takes only text")},
    {"--no-mmproj", NULL, NOTED(ENGINE, "hexpert takes only text")},
    {"--lora|--lora-scaled", ANY, REFUSED(ENGINE, "merge the adapter into the model first")},
    {"--override-kv|--rope-scaling|--rope-scale|--rope-freq-base|--rope-freq-scale|--yarn-orig-ctx",
     ANY, REFUSED(ENGINE, "hexpert takes the model's settings from its file")},

    /* Sizes */
    {"-c|--ctx-size", "0", DEFAULT_OF("--ctx")},
    {"-c|--ctx-size", ANY, RENAMES("--ctx")},
    {"-t|--threads", "-1", DEFAULT_OF("--threads")},
    {"-tb|--threads-batch", ANY, NOTED(ENGINE, "-t sets the threads of prefill too")},
    {"-ub|--ubatch-size", ANY, RENAMES("--batch")},
    {"-b|--batch-size", ANY, NOTED(ENGINE, "there is one batch size, which --batch or -ub sets")},
    {"-ctk|--cache-type-k", ANY, RENAMES("--kv")},
    {"-ctv|--cache-type-v", ANY, NOTED(ENGINE, "values take the keys' format, from --kv or -ctk")},
    {"-np|--parallel", "-1", DEFAULT_OF("--parallel")},
    {"-np", ANY, RENAMES("--parallel")},
    {"-np|--parallel", ANY, NOTED(ENGINE, "this command runs one sequence")},
    {"--swa-full|-kvu|--kv-unified|--context-shift|--no-context-shift", NULL,
     NOTED(ENGINE, "hexpert lays out the cache by itself")},

    /* Placement */
    {"-dev|--device", "none", SETS("--device", "cpu")},
    {"-dev|--device", "CUDA0", SETS("--device", "cuda")},
    {"-dev", ANY, RENAMES("--device")},
    {"-ngl|--gpu-layers|--n-gpu-layers", "0", SETS("--device", "cpu")},
    {"-ngl|--gpu-layers|--n-gpu-layers", ANY, NOTED(ENGINE, FITS)},
    {"-cmoe|--cpu-moe", NULL, SETS("--experts", "cpu")},
    {"-ncmoe|--n-cpu-moe|-ot|--override-tensor", ANY,
     NOTED(ENGINE, "hexpert keeps the most used experts on the GPU, as far as they fit")},
    {"-fit|--fit", ON_OR_OFF, NOTED(ENGINE, FITS)},
    {"-fitt|--fit-target|-fitc|--fit-ctx", ANY, NOTED(ENGINE, FITS)},
    {"-sm|--split-mode|-ts|--tensor-split|-mg|--main-gpu", ANY,
     NOTED(ENGINE, "hexpert divides the layers by free memory; --gpus chooses the cards")},
    {"-fa|--flash-attn", ON_OR_OFF, NOTED(ENGINE, FLASH)},
    {"-fa|--flash-attn", NULL, NOTED(ENGINE, FLASH)},
    {"-mmp|--mmap", "0|1", NOTED(ENGINE, MAPS)},
    {"--mmap|--no-mmap|--mlock|--warmup|--no-warmup", NULL, NOTED(ENGINE, MAPS)},
    {"--numa|--prio|--poll", ANY, NOTED(ENGINE, "nice, taskset and numactl apply to hexpert")},

    /* Drafts */
    {"-md|--model-draft|--spec-draft-model|-hfd|--hf-repo-draft", ANY, RENAMES("--draft")},
    {"--draft-max|--draft-n|--spec-draft-n-max", ANY, RENAMES("--draft-tokens")},
    {"--spec-type", "none", SETS("--draft", "none")},
    {"--spec-type", "mtp|draft-mtp", SETS("--draft", "mtp")},
    {"--spec-type|--draft-min|--draft-p-min|--spec-draft-n-min|--spec-draft-p-min|-ngld", ANY,
     NOTED("--draft", "hexpert drafts by itself, as far as that pays; see --draft")},

    /* Sampling */
    {"-n|--predict|--n-predict", "-1|-2", SETS("--tokens", "16777216")},
    {"--predict|--n-predict|--n-gen", ANY, RENAMES("--tokens")},
    {"-n|--predict|--n-predict", "-1", DEFAULT_OF(SERVE)},
    {"-n|--predict|--n-predict", ANY, REFUSED(SERVE, "a request sets its own `max_tokens`")},
    {"--temperature", ANY, RENAMES("--temp")},
    {"--top-k", "-1", SETS("--top-k", "0")},
    {"-s", ANY, RENAMES("--seed")},
    {"-s|--seed", ANY, NOTED(SERVE, "a request sets its own `seed`")},
    {"--repeat-last-n", ANY, NOTED(SAMPLER, "penalties fall on the reply so far")},
    {"--samplers", ANY, NOTED(SAMPLER, "the order is penalties, temperature, top-k, top-p, min-p")},
    {"--typical|--typical-p", "1|1.0", DEFAULT_OF(SAMPLER)},
    {"--mirostat|--dry-multiplier|--xtc-probability|--dynatemp-range", "0|0.0",
     DEFAULT_OF(SAMPLER)},
    {"--typical|--typical-p|--mirostat|--dry-multiplier|--xtc-probability|--dynatemp-range|"
     "--top-n-sigma|--top-nsigma",
     ANY, REFUSED(SAMPLER, "hexpert has no such sampler")},
    {"-jf|--json-schema-file", ANY, RENAMES("--schema")},
    {"-j|--json-schema|--grammar|--grammar-file|--format", ANY,
     REFUSED("--schema", "give a JSON Schema with --schema FILE")},

    /* Chat */
    {"-sys|--system-prompt", ANY, RENAMES("--system")},
    {"--chat-template-file", ANY, RENAMES("--template")},
    {"--chat-template", ANY, REFUSED(CHAT, "leave it out, or give a Jinja file with --template")},
    {"--jinja", NULL, NOTED(SAMPLER, "chats always use a Jinja template")},
    {"--reasoning-format", ANY, NOTED(CHAT, "reasoning is always kept apart from the answer")},
    {"-rea|--reasoning|--think", "off|false", SETS("--reasoning", "none")},
    {"-rea|--reasoning|--think", "on|true", SETS("--reasoning", "medium")},
    {"-rea|--think", "auto|low|medium|high", RENAMES("--reasoning")},
    {"--think", NULL, SETS("--reasoning", "medium")},
    {"--reasoning-budget", "0", SETS("--reasoning", "none")},
    {"--reasoning-budget", "-1", DEFAULT_OF(CHAT)},
    {"--reasoning-budget|--chat-template-kwargs", ANY, REFUSED(RUN, "use --reasoning")},
    {"-rea|--reasoning|--reasoning-budget|--chat-template-kwargs", ANY,
     REFUSED(SERVE, "a request sets its own `reasoning_effort` or `chat_template_kwargs`")},
    {"-cnv|--conversation|-i|--interactive|-st|--single-turn", NULL,
     NOTED(RUN, "it chats, or answers once if it is given a message")},
    {"-no-cnv|--no-conversation", NULL, REFUSED(RUN, "`hexpert complete` continues a text")},
    {"-no-cnv|--no-conversation", NULL, NOTED("--special", "this command applies no template")},
    {"-co|--color", ON_OR_OFF, NOTED("--seed", TERMINAL)},
    {"-co|--color|--no-display-prompt|--simple-io|--nowordwrap", NULL, NOTED("--seed", TERMINAL)},
    {"-v|--verbose|--log-disable", NULL, NOTED("MODEL", "hexpert has one level of logging")},

    /* The server */
    {"-a|--alias", ANY, RENAMES("--name")},
    {"-to|--timeout", ANY, RENAMES("--idle-timeout")},
    {"-cb|--cont-batching|--metrics|--embedding|--embeddings|--cache-prompt", NULL,
     NOTED(SERVE, "that is always on")},
    {"--cache-reuse|-cram|--cache-ram", ANY,
     NOTED(SERVE, "the prefix cache is always on, and --cache-tokens sizes it")},

    /* The other tools */
    {"--n-prompt", ANY, RENAMES("--prompt")},
    {"--n-depth", ANY, RENAMES("--depth")},
    {"--repetitions", ANY, RENAMES("--runs")},
    {"--chunks", ANY, RENAMES("--windows")},
    {"--no-parse-special", NULL, RENAMES("--no-control")},
    {"--outtype", ANY, RENAMES("--quant")},
    {"--outfile", ANY, RENAMES("OUT")},
    {0},
};

static bool fits_value(const hx_alias *alias, const char *value, bool is_own) {
    if (!alias->values || strcmp(alias->values, ANY) == 0) {
        return !is_own;
    }
    return value && hx_item_index(alias->values, value, true) >= 0;
}

const hx_alias *hx_find_alias(const hx_usage *usage, const char *name, const char *value) {
    const bool is_own = hx_find_spelling(usage, name);
    for (const hx_alias *alias = hx_aliases; alias->names; alias++) {
        if (hx_item_index(alias->names, name, false) >= 0 && hx_find_option(usage, alias->option) &&
            fits_value(alias, value, is_own)) {
            return alias;
        }
    }
    return NULL;
}

const char *hx_command_alias(const char *name) {
    static const char *const COMMANDS[][2] = {
        {"pull", "download"},
        {"ls", "list"},
        {"show", "info"},
    };
    for (size_t i = 0; i < HX_COUNT_OF(COMMANDS); i++) {
        if (strcmp(name, COMMANDS[i][0]) == 0) {
            return COMMANDS[i][1];
        }
    }
    return name;
}
