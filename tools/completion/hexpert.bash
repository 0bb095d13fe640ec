# Completion for bash. The candidates come from the program's own tables of options.
# shellcheck shell=bash

_hexpert() {
    local word candidate words=()
    # Bash makes three words of --kv=f16.
    for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
        [[ $word == = ]] || words+=("$word")
    done
    [[ ${COMP_WORDS[COMP_CWORD]} == = ]] && words+=("")

    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        if [[ $candidate == :files ]]; then
            compopt -o default
        else
            COMPREPLY+=("$candidate")
        fi
    done < <("${1/#\~\//$HOME/}" --complete "${words[@]}" 2>/dev/null)
}

complete -F _hexpert hexpert
