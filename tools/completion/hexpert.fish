# Completion for fish. The candidates come from the program's own tables of options.

function __hexpert_candidates
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l program (string replace -r '^~/' "$HOME/" -- $words[1])
    for line in ($program --complete $words[2..] "$current" 2>/dev/null)
        if test "$line" = :files
            complete --do-complete "__hexpert_any_file $current" # an unknown command takes files
        else
            printf '%s\n' $line
        end
    end
end

complete -c hexpert -f -a '(__hexpert_candidates)'
