/* Journals: files in memory that every process of the work maps, and appends its events to.
 *
 * Nothing is buffered, since pools kill their workers. No descriptor is kept, since programs close those that
 * they do not know, and the number might then belong to the user's file.
 */
#include "observer.h"
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

struct header { /* As in journal.py. */
    uint64_t end, capacity;
    int64_t newest_ctime;
    uint32_t closed, overflowed;
    char cwd[PATH_MAX];
};

enum { FREE, CLAIMED, LIVE };
enum { FIRST_VIEW = 1 << 20, VIEWS = 9, HEAD_BYTES = 17 };
#define VIEW_BYTES(index) ((size_t)FIRST_VIEW << 2 * (index))

static struct journal {
    int state, writers;
    char *views[VIEWS]; /* Ever longer mappings of the file, made when needed: address space may be limited. */
    char address[ADDRESS_BYTES];
} journals[MOST_JOURNALS];
static int used;
static uint64_t generation, last_id, recent[1 << 14];

int moved; /* Whether the working directory may differ from a journal's. */
__thread const char *pattern;
__thread int runs_the_work;
static __thread int muted;

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define ADD(place, value) __atomic_fetch_add(&(place), value, __ATOMIC_SEQ_CST)
#define SWAP(place, expected, value) __sync_bool_compare_and_swap(&(place), expected, value)
#define HEADER(journal) ((struct header *)(journal)->views[0])

/* Runs the statement for each journal that is open, which meanwhile cannot be unmapped. */
#define EACH_JOURNAL(statement)                                                          \
    for (struct journal *journal = journals; journal < journals + LOAD(used); journal++) \
        if (LOAD(journal->state) == LIVE) {                                              \
            ADD(journal->writers, 1);                                                    \
            if (LOAD(journal->state) == LIVE && !HEADER(journal)->closed) statement;     \
            ADD(journal->writers, -1);                                                   \
        }

int watching(void) {
    int any = 0;
    EACH_JOURNAL(any = 1)
    return any && !muted;
}

uint64_t new_id(void) { return (uint64_t)syscall(SYS_getpid) << 32 | (uint32_t)ADD(last_id, 1); }

static char *reserve(struct journal *journal, size_t size) {
    uint64_t start = ADD(HEADER(journal)->end, size);
    int index = 0;
    while (index < VIEWS && VIEW_BYTES(index) < start + size) index++;
    if (index < VIEWS && start + size <= HEADER(journal)->capacity) {
        if (!LOAD(journal->views[index])) {
            char *view = mremap(journal->views[0], 0, VIEW_BYTES(index), MREMAP_MAYMOVE);
            if (view != MAP_FAILED && !SWAP(journal->views[index], NULL, view)) munmap(view, VIEW_BYTES(index));
        }
        if (journal->views[index]) return journal->views[index] + start;
    }
    HEADER(journal)->overflowed = 1;
    return NULL;
}

/* An event is its kind, 16 hex digits, its text and a NUL. A second text follows, after a plus sign. */
static void append(struct journal *journal, char kind, uint64_t number, const char *folder, const char *text,
                   const char *second) {
    size_t size = HEAD_BYTES + strlen(folder) + strlen(text) + 1 + (second ? strlen(second) + 2 : 0);
    char *event = reserve(journal, size);
    if (!event) return;
    for (int digit = 16; digit; digit--, number >>= 4) event[digit] = "0123456789abcdef"[number & 15];
    char *end = stpcpy(stpcpy(event + HEAD_BYTES, folder), text);
    if (second) strcpy(stpcpy(end + 1, "+"), second);
    __atomic_store_n(event, kind, __ATOMIC_RELEASE); /* Last, so that half an event is none. */
}

/* Work may open one file a hundred million times. */
int is_repeat(char kind, uint64_t number, const char *folder, const char *text) {
    if (!strchr("RSIDAaZPcnvu", kind)) return 0;
    uint64_t hash = (LOAD(generation) << 8 | (uint8_t)kind) * 0x9e3779b97f4a7c15 ^ number;
    for (const char *part = folder; part; part = part == text ? NULL : text)
        for (const char *at = part; *at; at++) hash = (hash ^ (uint8_t)*at) * 0x100000001b3;
    return __atomic_exchange_n(&recent[(hash ^ hash >> 32) % COUNT(recent)], hash, __ATOMIC_RELAXED) == hash;
}

void note(char kind, uint64_t number, const char *text) {
    if (!is_repeat(kind, number, "", text)) EACH_JOURNAL(append(journal, kind, number, "", text, NULL))
}

int path_of(int descriptor, char *buffer) {
    char digits[12] = {0}, link[32], *first = digits + 11;
    for (unsigned rest = descriptor; rest || !*first; rest /= 10) *--first = '0' + rest % 10;
    strcpy(stpcpy(link, "/proc/self/fd/"), first);
    long length = descriptor == AT_FDCWD ? syscall(SYS_getcwd, buffer, PATH_MAX - 2) - 1
                                         : syscall(SYS_readlinkat, AT_FDCWD, link, buffer, PATH_MAX - 2);
    buffer[length > 0 ? length : 0] = 0;
    return length > 0 && length < PATH_MAX - 2;
}

/* A name stays relative if it is relative to the journal's working directory. */
void note_path(char kind, uint64_t number, int folder, const char *path, const char *second) {
    char base[PATH_MAX];
    *base = 0;
    if (!path || !*path) return;
    if (*path != '/' && (folder != AT_FDCWD || moved)) {
        if (!path_of(folder, base)) return note('!', 0, "it used a folder whose name cannot be found");
        if (base[1]) strcat(base, "/");
    }
    if (is_repeat(kind, number, base, path)) return;
    EACH_JOURNAL({
        int at_home = folder == AT_FDCWD && !strcmp(base, HEADER(journal)->cwd);
        append(journal, kind, number, at_home ? "" : base, path, second);
    })
}

void note_status(char kind, int folder, const char *path, const struct stat *status) {
    int64_t changed = status->st_ctim.tv_sec * 1000000000ull + status->st_ctim.tv_nsec;
    uint64_t modified = status->st_mtim.tv_sec * 1000000000ull + status->st_mtim.tv_nsec;
    /* As `stamp_of` in state/files.py. */
    uint64_t stamp = (uint64_t)status->st_size * 0x9e3779b97f4a7c15 + (uint64_t)changed * 0xc2b2ae3d27d4eb4f +
                     modified * 0x165667b19e3779f9 + status->st_ino * 0x27d4eb2f165667c5 + status->st_mode;
    EACH_JOURNAL(if (changed > HEADER(journal)->newest_ctime) HEADER(journal)->newest_ctime = changed)
    note_path(kind, stamp, folder, path, NULL);
    if (!status->st_ctim.tv_nsec) note_path('I', status->st_dev, folder, path, NULL);
}

void list_journals(char *buffer) {
    *buffer = 0;
    EACH_JOURNAL(strcat(strcat(buffer, ":"), journal->address))
}

EXPORT void r0_list_journals(char *buffer) { list_journals(buffer); }

/* Let go of the journals that are closed. */
EXPORT void r0_detach(void) {
    for (struct journal *journal = journals; journal < journals + LOAD(used); journal++) {
        ADD(journal->writers, 1);
        int ours = LOAD(journal->state) == LIVE && HEADER(journal)->closed && SWAP(journal->state, LIVE, CLAIMED);
        ADD(journal->writers, -1);
        if (!ours) continue;
        for (int turn = 0; turn < 100000 && LOAD(journal->writers); turn++) sched_yield();
        if (LOAD(journal->writers)) continue; /* A writer is stuck, so the mapping must stay. */
        for (int index = 0; index < VIEWS; index++)
            if (journal->views[index]) munmap(journal->views[index], VIEW_BYTES(index));
        memset(journal->views, 0, sizeof journal->views);
        STORE(journal->state, FREE);
    }
}

static int is_journal(const struct stat *status, const char *inode) {
    return S_ISREG(status->st_mode) && !status->st_nlink && status->st_ino == strtoull(inode, NULL, 10);
}

/* An address is /proc/PID/fd/N@INODE. Once the journal is closed, that path may lead to any other file. */
static char *map(const char *address) {
    const char *inode = strchr(address, '@');
    char path[ADDRESS_BYTES] = {0}, *view = MAP_FAILED;
    struct stat status;
    if (!inode || strlen(address) >= ADDRESS_BYTES) return view;
    memcpy(path, address, inode++ - address);
    if (syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) || !is_journal(&status, inode)) return view;
    int file = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return view;
    if (!syscall(SYS_fstat, file, &status) && is_journal(&status, inode))
        view = mmap(NULL, FIRST_VIEW, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return view;
}

/* Report to a journal from now on. Returns whether that worked. */
EXPORT int r0_attach(const char *address, int own) {
    int known = 0;
    r0_detach();
    EACH_JOURNAL(known |= !strcmp(journal->address, address))
    char *view = known ? MAP_FAILED : map(address);
    if (view == MAP_FAILED) return known;
    for (int index = 0; index < MOST_JOURNALS; index++) {
        struct journal *journal = &journals[index];
        if (!SWAP(journal->state, FREE, CLAIMED)) continue;
        journal->views[0] = view;
        strcpy(journal->address, address);
        for (int before; (before = LOAD(used)) <= index && !SWAP(used, before, index + 1);) continue;
        moved |= !own;
        runs_the_work |= own;
        STORE(journal->state, LIVE);
        ADD(generation, 1);
        return 1;
    }
    munmap(view, FIRST_VIEW);
    return 0;
}

EXPORT int r0_mute(int wanted) {
    int before = muted;
    muted = wanted;
    return before;
}

EXPORT void r0_match(const char *glob) { pattern = glob; }

EXPORT void r0_note(int kind, const char *text, const char *second) {
    if (!watching()) return;
    if (second) {
        EACH_JOURNAL(append(journal, kind, 0, "", text, second))
    } else {
        note(kind, 0, text);
    }
}

static void forget_other_threads(void) {
    for (int index = 0; index < MOST_JOURNALS; index++) journals[index].writers = 0;
}

__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_other_threads);
}
