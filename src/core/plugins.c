/* Finds and opens plug-in files. None is ever closed: its provider is listed for good. */
#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for dladdr
#include "core/plugins.h"

#include "base/error.h"
#include "core/registry.h"

#include <dirent.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __ELF__
#include <link.h>
#endif

/* The loader maps a file that a copy has cut short, and the process then dies where it touches the rest. */
static bool is_cut_short(const char *path) {
    bool cut = false;
#ifdef __ELF__
    ElfW(Ehdr) header;
    FILE *file = fopen(path, "rbe");
    if (!file)
        return false;
    if (fread(&header, sizeof header, 1, file) == 1 && memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 &&
        fseek(file, 0, SEEK_END) == 0)
        cut = (uint64_t)ftell(file) < header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize;
    fclose(file);
#endif
    return cut;
}

static rapt_status unloadable(const char *path, const char *reason) {
    return rapt_list_absent(rapt_fail(RAPT_ERROR_RUNTIME, "the plug-in %s cannot be loaded: %s", path, reason),
                            path, NULL);
}

rapt_status rapt_load_plugin(const char *path) {
    char full[PATH_MAX];
    if (!path)
        return rapt_fail(RAPT_ERROR_VALUE, "path is null, expected a plug-in's file");
    if (!realpath(path, full))
        return unloadable(path, "there is no such file");
    if (is_cut_short(full))
        return unloadable(path, "the file is cut short");
    void *library = dlopen(full, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return unloadable(path, dlerror());
    const rapt_plugin *(*entry)(void) = (const rapt_plugin *(*)(void))dlsym(library, "rapt_plugin_entry");
    return entry ? rapt_list_plugin(entry(), path) : unloadable(path, "it does not export rapt_plugin_entry");
}

static int is_library(const struct dirent *entry) {
    const char *suffix = strrchr(entry->d_name, '.');
    return suffix && strcmp(suffix, ".so") == 0;
}

static void load_folder(const char *folder) {
    struct dirent **entries = NULL;
    const int count = scandir(folder, &entries, is_library, alphasort);
    for (int i = 0; i < count; i++) {
        char path[2 * PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        rapt_load_plugin(path);
        free(entries[i]);
    }
    free((void *)entries);
}

static void load_installed(void) {
    char path[PATH_MAX];
    for (const char *rest = getenv("RAPT_PLUGINS"); rest && *rest;) {
        const int length = (int)strcspn(rest, ":");
        snprintf(path, sizeof path, "%.*s", length, rest);
        if (length)
            rapt_load_plugin(path);
        rest += length + (rest[length] == ':');
    }
    Dl_info self;
    const char *slash = dladdr((void *)load_installed, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (slash) {
        snprintf(path, sizeof path, "%.*s/plugins", (int)(slash - self.dli_fname), self.dli_fname);
        load_folder(path);
    }
}

void rapt_load_installed(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_installed);
}
