// Preloaded by fault_sweep.py, on Linux. It counts this process's file-system calls below one folder, and makes the
// chosen one fail, fall short or meet a signal. Calls on any other file pass through.

#define _GNU_SOURCE
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

// Kinds of call, as bits. fault_sweep.py has the same ones, and the same Plan.
enum { kLooks = 1, kReads = 2, kWrites = 4, kCreates = 8, kRenames = 16, kRemoves = 32, kFlushes = 64, kLocks = 128 };
enum { kNameLength = 24, kMostCalls = 4096, kMostDescriptors = 1024 };

// It lies in shared memory, and so outlasts a killed process.
typedef struct {
  char root[4096];
  int kinds;         // which calls are counted
  int position;      // of the fault among them, from 1; 0 for none
  int lasts;         // whether all later ones meet it too
  int error;         // an errno; or
  int signal;        // raised just before the call; with neither, half of the bytes are transferred
  int is_full;       // the disk reports no free space
  int is_read_only;  // no folder reports that it is writable
  int lacks;         // an errno with which every flush and every ftruncate is answered
  int count;
  char calls[kMostCalls][kNameLength];
} Plan;

static Plan* plan;
static bool is_watched[kMostDescriptors];

void follow_plan(Plan* given) { plan = given; }

static bool watches(int descriptor) {
  return plan != NULL && descriptor >= 0 && descriptor < kMostDescriptors && is_watched[descriptor];
}

static bool watches_at(int folder, const char* path) {
  if (plan == NULL) return false;
  return path[0] == '/' ? strncmp(path, plan->root, strlen(plan->root)) == 0 : watches(folder);
}

static bool watches_path(const char* path) { return watches_at(AT_FDCWD, path); }

static int watch(int descriptor, bool wanted) {
  if (descriptor >= 0 && descriptor < kMostDescriptors) is_watched[descriptor] = wanted;
  return descriptor;
}

// Counts the call. If it is the chosen one: raises the signal, halves `size`, or sets errno and returns true.
static bool fails(bool is_below_root, int kind, const char* name, size_t* size) {
  if (!is_below_root || (plan->kinds & kind) == 0) return false;
  const int number = __atomic_add_fetch(&plan->count, 1, __ATOMIC_SEQ_CST);
  if (number <= kMostCalls) strncpy(plan->calls[number - 1], name, kNameLength - 1);
  if (plan->position == 0 || (plan->lasts ? number < plan->position : number != plan->position)) return false;
  if (plan->signal != 0) raise(plan->signal);
  if (plan->signal == 0 && plan->error == 0 && size != NULL) *size = (*size + 1) / 2;
  if (plan->error != 0) errno = plan->error;
  return plan->error != 0;
}

#define REAL(name)                                          \
  ({                                                        \
    static __typeof__(&name) real;                          \
    real != NULL ? real : (real = dlsym(RTLD_NEXT, #name)); \
  })

#define CALL(name, kind, is_below_root, parameters, arguments) \
  int name parameters { return fails(is_below_root, kind, #name, NULL) ? -1 : REAL(name) arguments; }

#define TRANSFER(name, kind, parameters, arguments) \
  ssize_t name parameters { return fails(watches(file), kind, #name, &size) ? -1 : REAL(name) arguments; }

static int open_file(int folder, const char* path, int flags, va_list rest) {
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  const bool is_below_root = watches_at(folder, path);
  if (fails(is_below_root, creates ? kCreates : kLooks, "open", NULL)) return -1;
  return watch(REAL(openat64)(folder, path, flags, mode), is_below_root);
}

#define OPEN(name, parameters, folder)                     \
  int name parameters {                                    \
    va_list rest;                                          \
    va_start(rest, flags);                                 \
    const int file = open_file(folder, path, flags, rest); \
    va_end(rest);                                          \
    return file;                                           \
  }

// clang-format off
OPEN(open, (const char* path, int flags, ...), AT_FDCWD)
OPEN(open64, (const char* path, int flags, ...), AT_FDCWD)
OPEN(openat, (int folder, const char* path, int flags, ...), folder)
OPEN(openat64, (int folder, const char* path, int flags, ...), folder)

CALL(stat, kLooks, watches_path(path), (const char* path, struct stat* out), (path, out))
CALL(stat64, kLooks, watches_path(path), (const char* path, struct stat64* out), (path, out))
CALL(lstat, kLooks, watches_path(path), (const char* path, struct stat* out), (path, out))
CALL(lstat64, kLooks, watches_path(path), (const char* path, struct stat64* out), (path, out))
CALL(fstat, kLooks, watches(file), (int file, struct stat* out), (file, out))
CALL(fstat64, kLooks, watches(file), (int file, struct stat64* out), (file, out))
CALL(fstatat64, kLooks, watches_at(at, path), (int at, const char* path, struct stat64* out, int how), (at, path, out, how))
CALL(mkdir, kCreates, watches_path(path), (const char* path, mode_t mode), (path, mode))
CALL(rename, kRenames, watches_path(to), (const char* from, const char* to), (from, to))
CALL(link, kRenames, watches_path(to), (const char* from, const char* to), (from, to))
CALL(unlink, kRemoves, watches_path(path), (const char* path), (path))
CALL(unlinkat, kRemoves, watches_at(at, path), (int at, const char* path, int how), (at, path, how))
CALL(remove, kRemoves, watches_path(path), (const char* path), (path))
CALL(rmdir, kRemoves, watches_path(path), (const char* path), (path))
CALL(flock, kLocks, watches(file), (int file, int how), (file, how))

TRANSFER(read, kReads, (int file, void* data, size_t size), (file, data, size))
TRANSFER(pread, kReads, (int file, void* data, size_t size, off_t at), (file, data, size, at))
TRANSFER(pread64, kReads, (int file, void* data, size_t size, off64_t at), (file, data, size, at))
TRANSFER(write, kWrites, (int file, const void* data, size_t size), (file, data, size))
TRANSFER(pwrite, kWrites, (int file, const void* data, size_t size, off_t at), (file, data, size, at))
TRANSFER(pwrite64, kWrites, (int file, const void* data, size_t size, off64_t at), (file, data, size, at))
TRANSFER(copy_file_range, kWrites, (int from, off64_t* from_at, int file, off64_t* at, size_t size, unsigned how),
         (from, from_at, file, at, size, how))
// clang-format on

int access(const char* path, int mode) {
  if (fails(watches_path(path), kLooks, "access", NULL)) return -1;
  if (!watches_path(path) || !plan->is_read_only || (mode & W_OK) == 0) return REAL(access)(path, mode);
  errno = EROFS;
  return -1;
}

static bool is_lacking(int file) {
  if (!watches(file) || plan->lacks == 0) return false;
  errno = plan->lacks;
  return true;
}

int ftruncate64(int file, off64_t size) {
  return is_lacking(file) || fails(watches(file), kCreates, "ftruncate64", NULL) ? -1 : REAL(ftruncate64)(file, size);
}

int ftruncate(int file, off_t size) { return ftruncate64(file, size); }

// These two are never carried out: no test cuts the power, and thousands of runs would wait for the disk.
int fsync(int file) {
  if (!watches(file)) return REAL(fsync)(file);
  return is_lacking(file) || fails(true, kFlushes, "fsync", NULL) ? -1 : 0;
}

int sync_file_range(int file, off64_t at, off64_t size, unsigned how) {
  if (!watches(file)) return REAL(sync_file_range)(file, at, size, how);
  if (is_lacking(file)) return -1;
  return (how & SYNC_FILE_RANGE_WAIT_AFTER) != 0 && fails(true, kFlushes, "sync_file_range", NULL) ? -1 : 0;
}

// As on Linux, the descriptor is gone even if the call fails.
int close(int file) {
  const bool was_watched = watches(file);
  const int result = REAL(close)(watch(file, false));
  return fails(was_watched, kLooks, "close", NULL) ? -1 : result;
}

DIR* opendir(const char* path) {
  if (fails(watches_path(path), kLooks, "opendir", NULL)) return NULL;
  DIR* folder = REAL(opendir)(path);
  if (folder != NULL) watch(dirfd(folder), watches_path(path));
  return folder;
}

struct dirent* readdir(DIR* folder) {
  return fails(watches(dirfd(folder)), kLooks, "readdir", NULL) ? NULL : REAL(readdir)(folder);
}

struct dirent64* readdir64(DIR* folder) {
  return fails(watches(dirfd(folder)), kLooks, "readdir", NULL) ? NULL : REAL(readdir64)(folder);
}

int closedir(DIR* folder) {
  watch(dirfd(folder), false);
  return REAL(closedir)(folder);
}

#define SPACE(name)                                                            \
  int name(const char* path, struct name* out) {                               \
    if (fails(watches_path(path), kLooks, #name, NULL)) return -1;             \
    const int result = REAL(name)(path, out);                                  \
    if (watches_path(path) && plan->is_full) out->f_bavail = out->f_bfree = 0; \
    return result;                                                             \
  }

SPACE(statvfs)
SPACE(statvfs64)
