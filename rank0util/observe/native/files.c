/* The hooks on files and folders. Calls inside libc pass no hook, so each way in has its own. */
#include "observer.h"
#include <dirent.h>

#define HERE AT_FDCWD
typedef const char *Path;

static void failed(char absent, int folder, Path path, int error) {
    if (error == ENOENT || error == ENOTDIR || error == ELOOP || error == ENAMETOOLONG)
        note_path(absent, 0, folder, path, NULL);
    else if (error == EACCES || error == EPERM)
        note_path('F', 0, folder, path, NULL);
    else if (error != EFAULT && error != EINTR && error != EINVAL && error != ENOSYS)
        note_path('E', error, folder, path, NULL);
}

static void linked(int folder, Path path) {
    char target[PATH_MAX];
    long length = syscall(SYS_readlinkat, folder, path, target, sizeof target - 1);
    if (length < 0) return;
    target[length] = 0;
    note_path('K', 0, folder, path, target);
}

static void found(char kind, int folder, Path path, const struct stat *status) {
    if (S_ISREG(status->st_mode)) note_status(kind, folder, path, status);
    else if (S_ISDIR(status->st_mode)) note_path('D', 0, folder, path, NULL);
    else if (S_ISLNK(status->st_mode)) linked(folder, path);
    else if (kind == 'R') note_path('Z', 0, folder, path, NULL);
}

static void looked(int result, int error, int folder, Path path, const struct stat *status) {
    if (result) failed('A', folder, path, error);
    else found('S', folder, path, status);
}

void note_look(char kind, int folder, Path path) {
    struct stat status;
    if (syscall(SYS_newfstatat, folder, path, &status, 0)) failed('A', folder, path, errno);
    else found(kind, folder, path, &status);
}

static void look_at_link(int folder, Path path) {
    struct stat status;
    int result = syscall(SYS_newfstatat, folder, path, &status, AT_SYMLINK_NOFOLLOW);
    looked(result, errno, folder, path, &status);
}

/* Names that are relative to this folder will be reported under its resolved name. */
static void entered(int descriptor, int folder, Path path) {
    char place[PATH_MAX];
    if (path_of(descriptor, place)) note_path('O', 0, folder, path, place);
}

/* A digest of an HDF5 file, or 0. HDF5 rewrites a flag in a file that it has open for updates, even if the work
 * only reads, so only the content can show that the file is as it was. */
EXPORT uint64_t r0_hdf5_digest(int file) {
    uint64_t block[512], digest = 1;
    struct stat status;
    long size;
    if (syscall(SYS_fstat, file, &status) || status.st_size > 256 << 20) return 0;
    for (off_t at = 0; memset(block, 0, sizeof block), (size = pread(file, block, sizeof block, at)) > 0; at += size) {
        if (!at && memcmp(block, "\x89HDF", 4)) return 0;
        for (size_t word = 0; word < COUNT(block); word++)
            digest = ((digest << 29 | digest >> 35) ^ block[word]) * 0x9e3779b97f4a7c15;
    }
    return size ? 0 : digest + status.st_size;
}

static void updated(int file, int folder, Path path, const struct stat *status) {
    note_status('U', folder, path, status);
    if (!is_repeat('u', status->st_ino, "", path)) note_path('Y', r0_hdf5_digest(file), folder, path, NULL);
}

static void opened(int file, int error, int folder, Path path, int flags) {
    int access = flags & O_ACCMODE, reads_only = access == O_RDONLY && !(flags & (O_CREAT | O_TRUNC));
    struct stat status;
    if ((flags & O_TMPFILE) == O_TMPFILE) return;
    if (file < 0 && (error == EEXIST || error == EISDIR || error == ENOTDIR)) return note_look('S', folder, path);
    if (file < 0) return failed(reads_only && !(flags & (O_DIRECTORY | O_PATH)) ? 'a' : 'A', folder, path, error);
    if (syscall(SYS_fstat, file, &status)) return failed('A', folder, path, errno);
    if (S_ISDIR(status.st_mode)) entered(file, folder, path);
    if (reads_only || !S_ISREG(status.st_mode))
        found(flags & O_PATH || access == O_WRONLY ? 'S' : 'R', folder, path, &status);
    else if (flags & O_APPEND && access == O_WRONLY && !(flags & (O_TRUNC | O_EXCL)))
        note_path('P', !status.st_size, folder, path, NULL);
    else if (flags & O_TRUNC || (flags & O_CREAT && !status.st_size))
        note_path('W', !!(flags & O_EXCL), folder, path, NULL);
    else
        updated(file, folder, path, &status);
}

static void streamed(FILE *stream, int error, Path path, const char *mode) {
    int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0;
    flags |= strchr(mode, '+') ? O_RDWR : flags ? O_WRONLY : O_RDONLY;
    opened(stream ? fileno(stream) : -1, error, HERE, path, flags);
}

/* The names as they are now, joined by slashes, in as many events as it takes. */
static void listed(int descriptor, Path path) {
    union { struct dirent64 first; char bytes[4096]; } entries;
    char names[sizeof entries];
    uint64_t id = new_id();
    off_t position = lseek(descriptor, 0, SEEK_CUR);
    long size;
    lseek(descriptor, 0, SEEK_SET);
    if (pattern) note('G', id, pattern);
    do {
        char *end = names;
        *end = 0;
        size = syscall(SYS_getdents64, descriptor, &entries, sizeof entries);
        for (long at = 0; at < size; at += ((struct dirent64 *)(entries.bytes + at))->d_reclen)
            end = stpcpy(stpcpy(end, entries.bytes + at + __builtin_offsetof(struct dirent64, d_name)), "/");
        if (size < 0) failed('A', HERE, path, errno);
        else note_path('L', id, HERE, path, names);
    } while (size > 0);
    lseek(descriptor, position, SEEK_SET);
}

static void list(Path path) {
    int descriptor = syscall(SYS_openat, HERE, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    opened(descriptor, errno, HERE, path, O_DIRECTORY);
    if (descriptor < 0) return;
    listed(descriptor, path);
    close(descriptor);
}

/* OpenMP's runtime opens this folder in each new process, only to see that it is there. */
static int is_probe(Path path, void *caller) {
    Dl_info library;
    return path && !strcmp(path, "/dev/shm") && dladdr(caller, &library) &&
           (strstr(library.dli_fname, "/libomp") || strstr(library.dli_fname, "/libiomp") ||
            strstr(library.dli_fname, "/libgomp"));
}

static void list_open(int descriptor) {
    char place[PATH_MAX];
    if (path_of(descriptor, place)) listed(descriptor, place);
    else note('!', 0, "it listed a folder whose name cannot be found");
}

static void changed(char kind, int result, int folder, Path path) {
    if (result) look_at_link(folder, path);
    else note_path(kind, 0, folder, path, NULL);
}

static void renamed(int result, int from, Path old, int to, Path new) {
    char place[2 * PATH_MAX] = "";
    if (result) return look_at_link(from, old), look_at_link(to, new);
    if (*old != '/' && path_of(from, place)) strcat(place, "/");
    note_path('V', 0, to, new, strncat(place, old, PATH_MAX - 1));
}

static void hard_linked(int result, int from, Path old, int to, Path new) {
    note_look('R', from, old);
    changed('W', result, to, new);
}

static void soft_linked(int result, Path target, int folder, Path path) {
    if (result) look_at_link(folder, path);
    else note_path('H', 0, folder, path, target);
}

static void resolved(const char *result, Path path) {
    if (result) note_path('Q', 0, HERE, path, result);
    note_look('S', HERE, path);
}

static void looked_at(int at, Path path, int flags) {
    if (flags & AT_SYMLINK_NOFOLLOW) look_at_link(at, path);
    else note_look('S', at, path);
}

/* Rust and libuv make these calls by number. */
HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
    long result = real_syscall(number, a, b, c, d, e, f);
    int error = errno;
    if (number == SYS_openat && watching()) opened(result, error, a, (Path)b, c);
    if (number == SYS_newfstatat && watching()) looked(result, error, a, (Path)b, (struct stat *)c);
    if (number == SYS_statx && watching()) looked_at(a, (Path)b, c);
    if (number == SYS_renameat2 && watching()) renamed(result, a, (Path)b, c, (Path)d);
    if (number == SYS_getdents64 && !result && watching()) list_open(a);
#ifdef SYS_open
    if (number == SYS_open && watching()) opened(result, error, HERE, (Path)a, b);
#endif
    errno = error;
    return result;
}

/* The mode of `open` is passed like any other argument on x86-64 and aarch64. */
#define OPEN(name) \
    AFTER(int, name, (Path path, int flags, int mode), (path, flags, mode), opened(result, error, HERE, path, flags))
#define OPEN_AT(name)                                                                   \
    AFTER(int, name, (int at, Path path, int flags, int mode), (at, path, flags, mode), \
          opened(result, error, at, path, flags))
#define CREATE(name) \
    AFTER(int, name, (Path path, int mode), (path, mode), opened(result, error, HERE, path, O_WRONLY | O_TRUNC))
#define TEMPORARY(name) \
    AFTER(int, name, (char *path, int a, int b), (path, a, b), changed('W', result < 0, HERE, path))
#define STREAM(name)                                                                  \
    AFTER(FILE *, name, (Path path, const char *mode, FILE *old), (path, mode, old), \
          streamed(result, error, path, mode))
#define STAT(name) \
    AFTER(int, name, (Path path, struct stat *out), (path, out), looked(result, error, HERE, path, out))
#define STAT_AT(name)                                                                           \
    AFTER(int, name, (int at, Path path, struct stat *out, int flags), (at, path, out, flags), \
          looked(result, error, at, path, out))
#define OLD_STAT(name)                                                                  \
    AFTER(int, name, (int version, Path path, struct stat *out), (version, path, out), \
          looked(result, error, HERE, path, out))
/* From glibc 2.33 this name cannot be linked to without its version, so the hook makes the system call. */
#define OLD_STAT_AT(name)                                                                                       \
    static int hook_##name(int version __attribute__((unused)), int at, Path path, struct stat *out, int flags) { \
        return hook_syscall(SYS_newfstatat, at, (long)path, (long)out, flags, 0, 0);                            \
    }
/* For functions whose other arguments are only passed on. */
#define ON_PATH(type, name, report) AFTER(type, name, (Path path, long a, long b, long c), (path, a, b, c), report)
#define AT_PATH(type, name, report) \
    AFTER(type, name, (int at, Path path, long a, long b, long c), (at, path, a, b, c), report)

#define EACH_FILE_HOOK(X)                                                                                        \
    X(OPEN, open) X(OPEN, open64) X(OPEN, __open_2) X(OPEN, __open64_2) X(CREATE, creat) X(CREATE, creat64)      \
    X(OPEN_AT, openat) X(OPEN_AT, openat64) X(OPEN_AT, __openat_2) X(OPEN_AT, __openat64_2)                      \
    X(STREAM, fopen) X(STREAM, fopen64) X(STREAM, freopen) X(STREAM, freopen64)                                  \
    X(TEMPORARY, mkstemp) X(TEMPORARY, mkstemp64) X(TEMPORARY, mkostemp) X(TEMPORARY, mkostemp64)                \
    X(TEMPORARY, mkstemps) X(TEMPORARY, mkstemps64) X(TEMPORARY, mkostemps) X(TEMPORARY, mkostemps64)            \
    X(STAT, stat) X(STAT, stat64) X(STAT, lstat) X(STAT, lstat64) X(STAT_AT, fstatat) X(STAT_AT, fstatat64)      \
    X(OLD_STAT, __xstat) X(OLD_STAT, __xstat64) X(OLD_STAT, __lxstat) X(OLD_STAT, __lxstat64)                    \
    X(OLD_STAT_AT, __fxstatat) X(OLD_STAT_AT, __fxstatat64)                                                      \
    X(ACCESS, access) X(ACCESS, eaccess) X(ACCESS, euidaccess) X(SCAN, scandir) X(SCAN, scandir64)               \
    X(WALK, ftw) X(WALK, ftw64) X(WALK, nftw) X(WALK, nftw64) X(WALKS, fts_open) X(WALKS, fts64_open)            \
    X(GLOB, glob) X(GLOB, glob64) X(REMOVE, unlink) X(REMOVE, rmdir) X(REMOVE, remove)                           \
    X(RESOLVE, realpath) X(RESOLVE, __realpath_chk) X(RESOLVE, canonicalize_file_name)                           \
    X(TRUNCATE, truncate) X(TRUNCATE, truncate64) X(READ_LINK, readlink) X(READ_LINK, __readlink_chk)            \
    X(RENAME_AT, renameat) X(RENAME_AT, renameat2) X(CWD, getcwd) X(CWD, __getcwd_chk) X(CWD, get_current_dir_name)
#define ACCESS(name) ON_PATH(int, name, note_look('S', HERE, path))
#define SCAN(name) ON_PATH(int, name, list(path))
#define WALK(name) ON_PATH(int, name, note_path('T', 0, HERE, path, NULL))
#define WALKS(name)                                                       \
    AFTER(void *, name, (Path *paths, long a, long b), (paths, a, b), \
          for (Path *path = paths; *path; path++) note_path('T', 0, HERE, *path, NULL))
#define GLOB(name) ON_PATH(int, name, note_path('T', 1, HERE, path, NULL))
#define REMOVE(name) ON_PATH(int, name, changed('X', result, HERE, path))
#define RESOLVE(name) ON_PATH(char *, name, resolved(result, path))
#define READ_LINK(name) ON_PATH(ssize_t, name, look_at_link(HERE, path))
#define TRUNCATE(name) ON_PATH(int, name, note_path(a ? 'U' : 'W', 0, HERE, path, NULL))
#define RENAME_AT(name)                                                                             \
    AFTER(int, name, (int from, Path old, int to, Path new, int flags), (from, old, to, new, flags), \
          renamed(result, from, old, to, new))
#define CWD(name) AFTER(char *, name, (long a, long b, long c), (a, b, c), note('c', 0, ""))
#define DEFINE(shape, name) shape(name)
EACH_FILE_HOOK(DEFINE)

AT_PATH(int, statx, looked_at(at, path, a))
AT_PATH(int, faccessat, looked_at(at, path, b))
AT_PATH(ssize_t, readlinkat, look_at_link(at, path))
AT_PATH(int, unlinkat, changed('X', result, at, path))
AT_PATH(int, mkdirat, changed('M', result, at, path))
ON_PATH(int, mkdir, changed('M', result, HERE, path))
ON_PATH(char *, mkdtemp, changed('M', !result, HERE, path))
ON_PATH(DIR *, opendir, if (!is_probe(path, __builtin_return_address(0))) list(path))
AFTER(DIR *, fdopendir, (int descriptor), (descriptor), if (result) list_open(descriptor))
AFTER(int, rename, (Path old, Path new), (old, new), renamed(result, HERE, old, HERE, new))
AFTER(int, link, (Path old, Path new), (old, new), hard_linked(result, HERE, old, HERE, new))
AFTER(int, linkat, (int from, Path old, int to, Path new, int flags), (from, old, to, new, flags),
      hard_linked(result, from, old, to, new))
AFTER(int, symlink, (Path target, Path path), (target, path), soft_linked(result, target, HERE, path))
AFTER(int, symlinkat, (Path target, int at, Path path), (target, at, path), soft_linked(result, target, at, path))

static void about_to_enter(Path path) {
    int error = errno;
    if (watching()) {
        int descriptor = syscall(SYS_openat, HERE, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
        opened(descriptor, errno, HERE, path, O_PATH);
        if (descriptor >= 0) close(descriptor);
    }
    moved = 1;
    errno = error;
}

HOOK(int, chdir, (Path path)) { return about_to_enter(path), real_chdir(path); }
HOOK(int, fchdir, (int descriptor)) { return moved = 1, real_fchdir(descriptor); }
HOOK(int, posix_spawn_file_actions_addchdir_np, (void *actions, Path path)) {
    return about_to_enter(path), real_posix_spawn_file_actions_addchdir_np(actions, path);
}
AFTER(int, posix_spawn_file_actions_addopen, (void *actions, int file, Path path, int flags, int mode),
      (actions, file, path, flags, mode),
      flags & O_TRUNC ? note_path('W', 0, HERE, path, NULL) : note_look('R', HERE, path))

#define LIST(shape, name) ROW(name),
const struct hook file_hooks[] = {
    EACH_FILE_HOOK(LIST) ROW(statx), ROW(faccessat), ROW(readlinkat), ROW(unlinkat), ROW(mkdirat), ROW(mkdir),
    ROW(mkdtemp), ROW(opendir), ROW(fdopendir), ROW(rename), ROW(link), ROW(linkat), ROW(symlink), ROW(symlinkat),
    ROW(chdir), ROW(fchdir), ROW(posix_spawn_file_actions_addchdir_np), ROW(posix_spawn_file_actions_addopen),
    ROW(syscall), {0},
};
