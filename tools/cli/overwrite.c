/* Keeps a slip on the command line from destroying a model. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"

static bool starts_with(const char *path, const char *magic) {
    char head[16] = "";
    FILE *file = fopen(path, "rbe");
    if (file) {
        (void)!fread(head, 1, sizeof head, file);
        fclose(file);
    }
    return memcmp(head, magic, strlen(magic)) == 0;
}

/* By identity, since the folder may hold links, as those of Hugging Face's cache do. */
static bool folder_holds(const char *folder, const struct stat *file) {
    DIR *listing = folder ? opendir(folder) : NULL;
    bool found = false;
    if (listing) {
        struct stat other;
        for (const struct dirent *entry; !found && (entry = readdir(listing));) {
            found = fstatat(dirfd(listing), entry->d_name, &other, 0) == 0 &&
                    other.st_dev == file->st_dev && other.st_ino == file->st_ino;
        }
        closedir(listing);
    }
    return found;
}

hx_status hx_check_overwrite(const char *path, const char *magic, const char *source) {
    struct stat file;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size == 0 ||
        starts_with(path, magic)) {
        return HX_OK;
    }
    HX_REQUIRE(!starts_with(path, "GGUF") && !folder_holds(source, &file),
               "%s is a model's file, and would be overwritten; name another output", path);
    return HX_OK;
}
