// Stands in for zig.exe, which does not run under Wine 8. It hands its arguments to the script
// beside it, which runs the Linux zig. Wine cannot wait for that, so the answer comes in files.
#include <stdio.h>
#include <wchar.h>
#include <windows.h>

int main() {
  static wchar_t script[4096], answer[4096], line[40000];
  GetModuleFileNameW(nullptr, script, 4000);
  wcscpy(wcsrchr(script, L'.'), L".sh");
  swprintf(answer, 4096, L"%ls.%lu.%llu", script, GetCurrentProcessId(), GetTickCount64());
  swprintf(line, 40000, L"zig.sh \"%ls\" %ls", answer, GetCommandLineW());
  STARTUPINFOW start = {sizeof(start)};
  PROCESS_INFORMATION process;
  if (!CreateProcessW(script, line, nullptr, nullptr, 0, 0, nullptr, nullptr, &start, &process)) {
    return puts("error: the Linux zig did not start"), 1;
  }
  FILE* file;
  while (!(file = _wfopen(answer, L"rb"))) Sleep(50);
  const int failed = fgetc(file) != '0';
  for (int each; (each = fgetc(file)) != EOF;) putchar(each);
  fclose(file);
  _wremove(answer);
  return failed;
}
