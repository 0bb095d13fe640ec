# Completion for bash. The candidates come from the program's own tables of options.
# shellcheck shell=bash

_hexpert() {
    local word candidate words=()
    # Bash makes three words of --kv=f16, and of name:q8_0.
    for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
        if ((${#words[@]})) && [[ $word == [=:] || ${words[-1]} == *[=:] ]]; then
            words[-1]+=$word
        else
            words+=("$word")
        fi
    done
    local kept=${words[-1]%"$2"} # it replaces only the last of them

    COMPREPLY=()
    while IFS=$'\t' read -r candidate _; do
        if [[ $candidate == :files ]]; then
            compopt -o default
        else
            printf -v candidate %q "${candidate#"$kept"}" # a model's name may hold anything
            COMPREPLY+=("$candidate")
        fi
    done < <("${1/#\~\//$HOME/}" --complete "${words[@]}" 2>/dev/null)
}

complete -F _hexpert hexpert
