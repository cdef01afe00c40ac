/* Switching the hooks on and off, by rewriting the slots through which each loaded library calls libc. */
#include "observer.h"

#if defined __x86_64__
enum { CALL = R_X86_64_JUMP_SLOT, ADDRESS = R_X86_64_GLOB_DAT, POINTER = R_X86_64_64 };
#elif defined __aarch64__
enum { CALL = R_AARCH64_JUMP_SLOT, ADDRESS = R_AARCH64_GLOB_DAT, POINTER = R_AARCH64_ABS64 };
#endif

/* These change only inside dl_iterate_phdr, whose lock also keeps libraries from being unloaded. */
static struct patch {
    void **slot, *original, *hook;
} patches[1 << 16];
static size_t patch_count;
static unsigned long long patched_loads;
static int is_on;

static void *hook_named(const char *name);
REAL(void *, dlopen, (const char *, int));
REAL(void *, dlsym, (void *, const char *));

static const ElfW(Phdr) *segment_of(const struct dl_phdr_info *object, unsigned type, const void *address) {
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
        if (segment->p_type == type &&
            (!address || (uintptr_t)address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz))
            return segment;
    return NULL;
}

static int write_slot(const struct dl_phdr_info *object, void **slot, void *value) {
    uintptr_t size = getpagesize(), page = (uintptr_t)slot & -size;
    const ElfW(Phdr) *loaded = segment_of(object, PT_LOAD, slot), *sealed = segment_of(object, PT_GNU_RELRO, slot);
    /* The loader protects whole pages only, and so leaves the last part writable. */
    int is_sealed = sealed && page + size <= object->dlpi_addr + sealed->p_vaddr + sealed->p_memsz;
    if (!loaded || !(loaded->p_flags & PF_W)) return 0;
    if (is_sealed && mprotect((void *)page, size, PROT_READ | PROT_WRITE)) return 0;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (is_sealed) mprotect((void *)page, size, PROT_READ);
    return 1;
}

static void patch_table(const struct dl_phdr_info *object, const ElfW(Rela) *table, size_t first, size_t bytes,
                        const ElfW(Sym) *symbols, const char *names) {
    for (size_t index = first; table && index < bytes / sizeof *table; index++) {
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(table[index].r_info)];
        int type = ELF64_R_TYPE(table[index].r_info);
        if ((type != CALL && type != ADDRESS && type != POINTER) || symbol->st_shndx != SHN_UNDEF) continue;
        void **slot = (void **)(object->dlpi_addr + table[index].r_offset), *hook = hook_named(names + symbol->st_name);
        if (!hook || table[index].r_addend || (uintptr_t)slot % sizeof *slot || !*slot || *slot == hook) continue;
        /* A table of functions, as SQLite has, may since have been pointed at the library's own. */
        if (type == POINTER && segment_of(object, PT_LOAD, *slot)) continue;
        struct patch patch = {slot, *slot, hook};
        if (patch_count < COUNT(patches) && write_slot(object, slot, hook)) patches[patch_count++] = patch;
        else note('!', 0, "a library of this process could not be observed");
    }
}

static int patch_object(struct dl_phdr_info *object, size_t size __attribute__((unused)), void *loads) {
    if (object->dlpi_adds != *(unsigned long long *)loads) return 1;
    const ElfW(Phdr) *dynamic = segment_of(object, PT_DYNAMIC, NULL);
    /* Not this library, and not libc and the loader, which call each other. */
    if (!is_on || !dynamic || segment_of(object, PT_LOAD, patches) || strstr(object->dlpi_name, "/libc.so") ||
        strstr(object->dlpi_name, "/ld-linux"))
        return 0;
    uintptr_t values[DT_NUM] = {0}, relative = 0;
    for (const ElfW(Dyn) *entry = (void *)(object->dlpi_addr + dynamic->p_vaddr); entry->d_tag; entry++)
        if (entry->d_tag == DT_RELACOUNT) relative = entry->d_un.d_val;
        else if (entry->d_tag > 0 && entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
#define AT(tag) (void *)(values[tag] && values[tag] < object->dlpi_addr ? values[tag] + object->dlpi_addr : values[tag])
    patch_table(object, AT(DT_RELA), relative, values[DT_RELASZ], AT(DT_SYMTAB), AT(DT_STRTAB));
    patch_table(object, AT(DT_JMPREL), 0, values[DT_PLTRELSZ], AT(DT_SYMTAB), AT(DT_STRTAB));
    return 0;
}

static int restore_object(struct dl_phdr_info *object, size_t size __attribute__((unused)), void *unused) {
    for (struct patch *patch = patches; !is_on && patch < patches + patch_count; patch++)
        if (segment_of(object, PT_LOAD, patch->slot) && *patch->slot == patch->hook)
            write_slot(object, patch->slot, patch->original);
    return unused != NULL;
}

static int count_loads(struct dl_phdr_info *object, size_t size __attribute__((unused)), void *loads) {
    *(unsigned long long *)loads = object->dlpi_adds;
    return 1;
}

/* A library is listed while another thread still relocates it, and patching it then would crash. So count the
 * loads, let dladdr wait for the loader, and patch only if the count has stayed. */
static void patch_new_libraries(void) {
    unsigned long long loads;
    Dl_info unused;
    int error = errno;
    while (is_on && (dl_iterate_phdr(count_loads, &loads), loads != patched_loads)) {
        dladdr((void *)patches, &unused);
        if (!dl_iterate_phdr(patch_object, &loads)) patched_loads = loads;
    }
    errno = error;
}

static int switch_while_locked(struct dl_phdr_info *object, size_t size __attribute__((unused)), void *on) {
    is_on = *(int *)on;
    patched_loads = 0;
    if (!is_on) dl_iterate_phdr(restore_object, NULL), patch_count = 0;
    return object != NULL;
}

/* The hooks stay while any journal is open: this process may itself be part of another's work. */
EXPORT void r0_switch(int on) {
    char open[MOST_JOURNALS * (ADDRESS_BYTES + 1) + 1];
    list_journals(open);
    on |= *open;
    if (!on != !is_on) dl_iterate_phdr(switch_while_locked, &on);
    patch_new_libraries();
}

/* The loader looks at who calls it: for the run path of a bare name, and for the meaning of RTLD_NEXT. Such a
 * call is passed on as a jump. The new library is then patched at the dlsym that comes before its use. */
#if defined __clang__
#define JUMPING __attribute__((no_sanitize("address")))
#define JUMP __attribute__((musttail)) return
#else
#define JUMPING __attribute__((no_sanitize("address"), optimize("O2", "optimize-sibling-calls")))
#define JUMP return
#endif

__attribute__((noinline)) static void *open_by_path(const char *path, int flags) {
    void *handle = real_dlopen(path, flags);
    int error = errno;
    if (handle) patch_new_libraries();
    if (watching()) note_look('R', AT_FDCWD, path);
    errno = error;
    return handle;
}

JUMPING static void *hook_dlopen(const char *path, int flags) {
    if (path && strchr(path, '/') && !strchr(path, '$')) return open_by_path(path, flags);
    void *(*volatile next)(const char *, int) = real_dlopen; /* aarch64 cannot jump to a weak symbol by name. */
    JUMP next(path, flags);
}

/* ctypes and just-in-time compilers look libc's functions up by name. */
__attribute__((noinline)) static void *hook_to_hand_out(void *handle, const char *name) {
    patch_new_libraries();
    void *hook = is_on && handle != RTLD_NEXT ? hook_named(name) : NULL, *usual;
    return hook && (usual = real_dlsym(RTLD_DEFAULT, name)) && usual == real_dlsym(handle, name) ? hook : NULL;
}

JUMPING static void *hook_dlsym(void *handle, const char *name) {
    void *hook = hook_to_hand_out(handle, name);
    if (hook) return hook;
    void *(*volatile next)(void *, const char *) = real_dlsym;
    JUMP next(handle, name);
}

static void *hook_named(const char *name) {
    static const struct hook loader_hooks[] = {ROW(dlopen), ROW(dlsym), {0}};
    const struct hook *tables[] = {file_hooks, process_hooks, loader_hooks};
    if (name[0] == '_' ? name[1] != '_' : name[0] < 'a') return NULL; /* Most are C++'s or Python's. */
    for (size_t index = 0; index < COUNT(tables); index++)
        for (const struct hook *hook = tables[index]; hook->name; hook++)
            if (*hook->name == *name && !strcmp(hook->name, name)) return hook->function;
    return NULL;
}
