/* The programs that the work starts, and the servers that it talks to.
 *
 * A program gets this library preloaded, whatever environment it is given, and answers its start event. One
 * that stays silent is static, runs as another user or in a container, and so was not observed.
 */
#include "observer.h"
#include <arpa/inet.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/un.h>

#define PRELOAD "LD_PRELOAD="
#define JOURNALS "RANK0UTIL_JOURNALS="
enum { JOURNALS_BYTES = sizeof JOURNALS + 16 + MOST_JOURNALS * (ADDRESS_BYTES + 1) };
typedef char *const *Words;
static const char *library = "";

static int starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static size_t count_of(Words words) {
    size_t count = 0;
    while (words && words[count]) count++;
    return count;
}

static const char *preloaded_in(Words environment) {
    const char *found = "";
    for (; environment && *environment; environment++)
        if (starts_with(*environment, PRELOAD)) found = *environment + strlen(PRELOAD);
    return found;
}

/* Notes the start, and fills in the two variables. Ours is the last library, since a sanitizer must be first. */
static uint64_t announce(const char *program, const char *others, char *preload, char *journals) {
    uint64_t id = new_id(), rest = id;
    strcpy(stpcpy(stpcpy(stpcpy(preload, PRELOAD), others), *others ? ":" : ""), library);
    char *digits = stpcpy(journals, JOURNALS);
    for (int digit = 15; digit >= 0; digit--, rest >>= 4) digits[digit] = "0123456789abcdef"[rest & 15];
    list_journals(digits + 16);
    note('B', id, program);
    return id;
}

/* Evaluates `call`, which returns 0 if the program has started, with `environment` made to preload us. */
#define START(program, call)                                                                    \
    if (!watching()) return call;                                                               \
    const char *others = preloaded_in(environment);                                             \
    char preload[sizeof PRELOAD + strlen(others) + strlen(library) + 1], journals[JOURNALS_BYTES]; \
    char *extended[count_of(environment) + 3], **end = extended;                                \
    for (; environment && *environment; environment++)                                          \
        if (!starts_with(*environment, PRELOAD) && !starts_with(*environment, JOURNALS)) *end++ = *environment; \
    end[0] = preload, end[1] = journals, end[2] = NULL, environment = extended;                 \
    uint64_t id = announce(program, others, preload, journals);                                 \
    int result = call, error = errno;                                                           \
    if (result) note('b', id, program);                                                         \
    errno = error;                                                                              \
    return result

HOOK(int, execve, (const char *path, Words words, Words environment)) {
    START(path, real_execve(path, words, environment));
}
HOOK(int, execvpe, (const char *name, Words words, Words environment)) {
    START(name, real_execvpe(name, words, environment));
}
HOOK(int, fexecve, (int file, Words words, Words environment)) {
    START("a program given by its descriptor", real_fexecve(file, words, environment));
}
#define SPAWN(name)                                                                                      \
    HOOK(int, name, (pid_t *pid, const char *path, void *actions, void *how, Words words, Words environment)) { \
        START(path, real_##name(pid, path, actions, how, words, environment));                           \
    }
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
static int hook_execv(const char *path, Words words) { return hook_execve(path, words, environ); }
static int hook_execvp(const char *name, Words words) { return hook_execvpe(name, words, environ); }

#define EXEC_LIST(name, run, environment)                                          \
    static int hook_##name(const char *path, char *first, ...) {                   \
        va_list rest;                                                              \
        size_t count = 1;                                                          \
        va_start(rest, first);                                                     \
        for (char *word = first; word; word = va_arg(rest, char *)) count++;       \
        va_end(rest);                                                              \
        char *words[count];                                                        \
        va_start(rest, first);                                                     \
        for (size_t at = 0; at < count; at++) words[at] = at ? va_arg(rest, char *) : first; \
        Words given = environment;                                                 \
        va_end(rest);                                                              \
        return run(path, words, given);                                            \
    }
EXEC_LIST(execl, hook_execve, environ)
EXEC_LIST(execlp, hook_execvpe, environ)
EXEC_LIST(execle, hook_execve, va_arg(rest, Words))

static char *quote(char *end, const char *text) {
    end = stpcpy(end, " '");
    for (; *text; text++)
        if (*text == '\'') end = stpcpy(end, "'\\''");
        else *end++ = *text;
    return stpcpy(end, "'");
}

/* libc starts the shell of `system` and `popen` past all hooks, so that shell is told to start another. */
static char *observed_command(const char *command) {
    if (!command || !watching()) return NULL;
    const char *others = preloaded_in(environ);
    char preload[sizeof PRELOAD + strlen(others) + strlen(library) + 1], journals[JOURNALS_BYTES];
    announce("/bin/sh", others, preload, journals);
    char *text = malloc(4 * (sizeof preload + sizeof journals + strlen(command)) + 64);
    if (text) quote(stpcpy(quote(quote(stpcpy(text, "export"), preload), journals), "; exec /bin/sh -c"), command);
    return text;
}

#define SHELL(type, name)                                                    \
    HOOK(type, name, (const char *command, const char *mode)) {              \
        char *observed = observed_command(command);                          \
        type result = real_##name(observed ? observed : command, mode);      \
        int error = errno;                                                   \
        free(observed);                                                      \
        errno = error;                                                       \
        return result;                                                       \
    }
SHELL(int, system)
SHELL(FILE *, popen)

/* The event holds the port, and the host or the socket's path. Datagrams only find out an address. */
static void note_address(char kind, int socket, const struct sockaddr *address, socklen_t size) {
    char text[sizeof(struct sockaddr_un) + 1] = "";
    struct sockaddr_in6 copy = {0};
    int type = 0, offset = __builtin_offsetof(struct sockaddr_un, sun_path);
    if (getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) || type != SOCK_STREAM) return;
    if (address->sa_family == AF_UNIX && size > (socklen_t)offset && size <= sizeof(struct sockaddr_un)) {
        memcpy(text, (const char *)address + offset, size - offset);
        if (!*text) *text = '@';
        note(kind, 0, text);
    } else if (address->sa_family == AF_INET || address->sa_family == AF_INET6) {
        memcpy(&copy, address, size < sizeof copy ? size : sizeof copy);
        void *host = address->sa_family == AF_INET ? (void *)&copy.sin6_flowinfo : (void *)&copy.sin6_addr;
        if (inet_ntop(address->sa_family, host, text, sizeof text)) note(kind, ntohs(copy.sin6_port), text);
    }
}

static void note_socket(char kind, int socket) {
    struct sockaddr_storage own, peer;
    socklen_t own_size = sizeof own, peer_size = sizeof peer;
    if (getsockname(socket, (struct sockaddr *)&own, &own_size)) return;
    if (kind == 'l') return note_address('l', socket, (struct sockaddr *)&own, own_size);
    if (!getpeername(socket, (struct sockaddr *)&peer, &peer_size))
        note_address('n', socket, (struct sockaddr *)&peer, peer_size);
}

static void accepted(int socket) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (!getpeername(socket, (struct sockaddr *)&peer, &size)) note_address('l', socket, (void *)&peer, size);
}

AFTER(int, connect, (int socket, const struct sockaddr *address, socklen_t size), (socket, address, size),
      if (!result || (error != EFAULT && address->sa_family != AF_UNIX)) note_address('n', socket, address, size))
AFTER(int, listen, (int socket, int backlog), (socket, backlog), note_socket('l', socket))
AFTER(int, accept4, (int socket, void *address, void *size, int flags), (socket, address, size, flags),
      accepted(result))
/* A connection that was made before the work. Other threads have their own, such as those between ranks. */
AFTER(ssize_t, send, (int socket, const void *data, size_t size, int flags), (socket, data, size, flags),
      if (runs_the_work) note_socket('n', socket))

const struct hook process_hooks[] = {
    ROW(execve), ROW(execvpe), ROW(fexecve), ROW(execv), ROW(execvp), ROW(execl), ROW(execlp), ROW(execle),
    ROW(posix_spawn), ROW(posix_spawnp), ROW(system), ROW(popen), ROW(connect), ROW(listen), ROW(accept4),
    ROW(send), {0},
};

/* Notes the program's libraries. Go makes its system calls without libc, even when it links to it. */
static int survey(struct dl_phdr_info *object, size_t size __attribute__((unused)), void *is_go) {
    if (*object->dlpi_name == '/') note_look('R', AT_FDCWD, object->dlpi_name);
    for (int index = 0; index < object->dlpi_phnum; index++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[index];
        if (segment->p_type == PT_NOTE && !*object->dlpi_name)
            *(int *)is_go |= !!memmem((void *)(object->dlpi_addr + segment->p_vaddr), segment->p_memsz, "\4\0\0\0Go\0", 7);
    }
    return 0;
}

/* In a started program: report to the journals, and leave the environment as the work gave it. */
__attribute__((constructor)) static void start(int count, char **words) {
    Dl_info self;
    char *given = NULL, **kept = environ, *rest, *address;
    if (dladdr((void *)start, &self)) library = self.dli_fname;
    for (char **entry = environ; entry && *entry; entry++)
        if (starts_with(*entry, JOURNALS)) given = *entry + strlen(JOURNALS);
    if (!given) return;
    for (char **entry = environ; *entry; entry++) {
        char *ours = starts_with(*entry, PRELOAD) ? strstr(*entry, library) : NULL;
        if (ours && ours[-1] == ':') ours[-1] = 0;
        if (!starts_with(*entry, JOURNALS) && !(ours && ours[-1] == '=')) *kept++ = *entry;
    }
    *kept = NULL;
    int error = errno, is_go = 0;
    uint64_t id = strtoull(given, &rest, 16);
    while ((address = strsep(&rest, ":"))) r0_attach(address, 0);
    if (watching()) {
        const char *program = (const char *)getauxval(AT_EXECFN);
        r0_switch(1);
        dl_iterate_phdr(survey, &is_go);
        note_look('R', AT_FDCWD, program);
        for (int index = 1; index < count; index++) note('w', id, words[index]);
        if (!is_go) note('h', id, program);
    }
    errno = error;
}
