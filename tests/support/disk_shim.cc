// A wrapper around the file system calls of the real daemon, loaded with LD_PRELOAD. It notes what
// has been synced, so that tests/support/disk.py can simulate a power cut, and it fails calls on
// request.
//
// $DISK_SHIM_DATA is the data folder. In the folder $DISK_SHIM_STATE:
//   synced   if it exists, gets a line for each sync: "file INODE SIZE" for a file, and
//            "folder PATH NAME=INODE..." for a folder
//   inodes/  gets a hard link to each of those inodes, which keeps it and its number
//   fault    may hold "write ERRNO", "sync ERRNO" or "link ERRNO", to fail those calls in the data
//            folder
//   delay    may hold the microseconds that each sync in the data folder takes
//   last     may hold the number of the sync in the data folder at which the daemon exits
//   free     may hold the free bytes to report
//   boot_id  stands in for the kernel's
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

namespace {

std::string State(const std::string& name) { return std::getenv("DISK_SHIM_STATE") + ("/" + name); }

std::string Link(int descriptor) { return "/proc/self/fd/" + std::to_string(descriptor); }

// Empty unless it is in the data folder.
std::string PathOf(int descriptor) {
  std::string path(4096, '\0');
  path.resize(std::max<ssize_t>(readlink(Link(descriptor).c_str(), path.data(), path.size()), 0));
  return path.starts_with(std::getenv("DISK_SHIM_DATA")) ? path : "";
}

// Sets errno if so.
bool Fails(const std::string& call, int descriptor) {
  std::string wanted;
  int error = 0;
  std::ifstream(State("fault")) >> wanted >> error;
  if (wanted != call || PathOf(descriptor).empty()) return false;
  errno = error;
  return true;
}

struct stat Keep(int descriptor) {
  struct stat status = {};
  fstat(descriptor, &status);
  linkat(AT_FDCWD, Link(descriptor).c_str(), AT_FDCWD,
         State("inodes/" + std::to_string(status.st_ino)).c_str(), AT_SYMLINK_FOLLOW);
  return status;
}

std::string Listing(const std::string& folder) {
  std::string line = "folder " + folder;
  DIR* entries = opendir(folder.c_str());
  while (const dirent* entry = entries != nullptr ? readdir(entries) : nullptr) {
    const int file = openat(dirfd(entries), entry->d_name, O_RDONLY);
    if (file < 0) continue;
    if (const struct stat status = Keep(file); S_ISREG(status.st_mode) && status.st_nlink > 0) {
      line.append(" ").append(entry->d_name).append("=").append(std::to_string(status.st_ino));
    }
    close(file);
  }
  if (entries != nullptr) closedir(entries);
  return line;
}

// Records overwrite the zeros that pad a journal segment, so its size does not tell how much of it
// a sync covers. `ends` has where each inode's last pwritev ended; the padding comes by pwrite.
std::mutex ends_mutex;
auto& ends = *new std::map<ino_t, off_t>;

void NoteEnd(int descriptor, off_t end) {
  struct stat status = {};
  fstat(descriptor, &status);
  const std::lock_guard lock(ends_mutex);
  ends[status.st_ino] = end;
}

off_t SizeWithoutPadding(const std::string& path, const struct stat& status) {
  const std::lock_guard lock(ends_mutex);
  const auto end = path.ends_with(".journal") ? ends.find(status.st_ino) : ends.end();
  return end != ends.end() ? std::min(end->second, status.st_size) : status.st_size;
}

// Only what was there before the call counts as synced, and only once the call has returned.
int Sync(int descriptor, int (*real)(int)) {
  const std::string path = PathOf(descriptor);
  if (unsigned delay = 0; !path.empty() && std::ifstream(State("delay")) >> delay) usleep(delay);
  if (path.empty()) return real(descriptor);
  static std::atomic<int> syncs = 0;
  if (int last = 0; std::ifstream(State("last")) >> last && ++syncs >= last) _exit(1);
  if (Fails("sync", descriptor)) return -1;
  if (access(State("synced").c_str(), F_OK) != 0) return real(descriptor);
  static std::mutex listings_in_order;
  std::unique_lock lock(listings_in_order, std::defer_lock);
  const struct stat status = Keep(descriptor);
  std::string line = "file " + std::to_string(status.st_ino) + " " +
                     std::to_string(SizeWithoutPadding(path, status));
  if (S_ISDIR(status.st_mode)) {
    lock.lock();
    line = Listing(path);
  }
  if (real(descriptor) != 0) return -1;
  line += "\n";
  const int notes = openat(AT_FDCWD, State("synced").c_str(), O_WRONLY | O_APPEND | O_CREAT, 0600);
  if (REAL(write)(notes, line.data(), line.size()) < 0) std::abort();
  return close(notes);
}

}  // namespace

extern "C" {

int fsync(int descriptor) { return Sync(descriptor, REAL(fsync)); }
int fdatasync(int descriptor) { return Sync(descriptor, REAL(fdatasync)); }

ssize_t write(int descriptor, const void* bytes, size_t count) {
  static const auto real = REAL(write);
  if (!Fails("write", descriptor)) return real(descriptor, bytes, count);
  const int error = errno;
  real(descriptor, bytes, count / 2);  // A failed write can leave a part behind.
  errno = error;
  return -1;
}

ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  static const auto real = REAL(pwrite);
  return Fails("write", descriptor) ? -1 : real(descriptor, bytes, count, offset);
}

ssize_t pwritev(int descriptor, const iovec* parts, int count, off_t offset) {
  static const auto real = REAL(pwritev);
  if (!Fails("write", descriptor)) {
    const ssize_t written = real(descriptor, parts, count, offset);
    if (written > 0) NoteEnd(descriptor, offset + written);
    return written;
  }
  const int error = errno;
  real(descriptor, parts, count / 2, offset);  // A failed write can leave a part behind.
  errno = error;
  return -1;
}

int link(const char* from, const char* to) noexcept {
  std::string wanted;
  int error = 0;
  std::ifstream(State("fault")) >> wanted >> error;
  if (wanted != "link") return REAL(link)(from, to);
  errno = error;
  return -1;
}

int fstatvfs(int descriptor, struct statvfs* space) noexcept {
  const int result = REAL(fstatvfs)(descriptor, space);
  if (uint64_t bytes = 0; std::ifstream(State("free")) >> bytes) {
    space->f_bavail = bytes / space->f_frsize;
  }
  return result;
}

FILE* fopen(const char* path, const char* mode) {
  const bool is_boot_id = std::strcmp(path, "/proc/sys/kernel/random/boot_id") == 0;
  return REAL(fopen)(is_boot_id ? State("boot_id").c_str() : path, mode);
}

}  // extern "C"
