// The program's entry: every failure becomes one `error:` line and an exit code.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <exception>
#include <new>

#include "apps/command.h"
#include "apps/output.h"
#include "base/printable.h"

namespace {

/// Or the next file to be opened would take a closed stream's number, and get what is written to that. What holds the
/// number cannot serve as that stream, so using it still fails.
void hold_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) stream == STDIN_FILENO ? open("/dev/null", O_WRONLY) : open("/", O_RDONLY);
  }
}

}  // namespace

int main(int argc, char** argv) {
  using namespace bitmill::cli;
  constexpr size_t kLongestLine = 4000;
  hold_closed_streams();
  // A closed pipe or a file size limit then fails the write, which is reported like any other error.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    if (const auto command = parse_command_line(argc, argv)) command->run();
    flush_output();
    return 0;
  } catch (const UsageError& error) {
    std::fprintf(stderr, "error: %s (see bitmill --help)\n", bitmill::printable(error.what(), kLongestLine).c_str());
    return 2;
  } catch (const std::bad_alloc&) {
    std::fputs("error: the host is out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", bitmill::printable(error.what(), kLongestLine).c_str());
  }
  return 1;
}
