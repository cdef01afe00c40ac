/* The observer: hooks on libc's file calls, which report to the journals of the running work.
 *
 * It uses no Python API, so one build serves every Python and the programs that the work starts. A hook may run
 * in a signal handler or between vfork and exec: it takes no lock, allocates nothing, and keeps errno.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* A hook calls the real function through our own PLT, which is never patched. So a preloaded tool such as
 * Darshan still gets the call. An address from dlsym would not do: in a program built with -no-pie it is that
 * program's PLT entry, which leads back to the hook. */
#define REAL(type, name, parameters) extern type real_##name parameters __asm__(#name) __attribute__((weak))
#define HOOK(type, name, parameters) \
    REAL(type, name, parameters);    \
    static type hook_##name parameters

/* A hook that runs `report` on the real function's `result`. */
#define AFTER(type, name, parameters, arguments, report) \
    HOOK(type, name, parameters) {                       \
        type result = real_##name arguments;             \
        int error = errno;                               \
        if (watching()) report;                          \
        errno = error;                                   \
        return result;                                   \
    }

struct hook {
    const char *name;
    void *function;
};
#define ROW(name) {#name, (void *)hook_##name}
extern const struct hook file_hooks[], process_hooks[]; /* Each ends with an empty row. */

/* journal.c. The kinds of event are listed in journal.py. */
enum { MOST_JOURNALS = 64, ADDRESS_BYTES = 64 };
extern int moved;
extern __thread const char *pattern;
extern __thread int runs_the_work;
int watching(void);
uint64_t new_id(void);
int is_repeat(char kind, uint64_t number, const char *folder, const char *text);
void note(char kind, uint64_t number, const char *text);
void note_path(char kind, uint64_t number, int folder, const char *path, const char *second);
void note_status(char kind, int folder, const char *path, const struct stat *status);
int path_of(int descriptor, char *buffer);
void list_journals(char *buffer);
EXPORT int r0_attach(const char *address, int own);

/* files.c */
void note_look(char kind, int folder, const char *path);

/* slots.c */
EXPORT void r0_switch(int on);
