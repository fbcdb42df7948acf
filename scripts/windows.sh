#!/usr/bin/env bash
# Builds and tests the native kernels with a Windows Python and torch under Wine, on Debian 12.
# Usage: windows.sh FOLDER [pytest arguments]. It needs micromamba, and ziglang in $PYTHON.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$(realpath -m "$1") && shift
site=$root/env/Lib/site-packages
zig=$("${PYTHON:=python3}" -c 'import ziglang; print(ziglang.__path__[0])')/zig

export WINEPREFIX=$root/prefix WINEDEBUG=-all WINEPATH="Z:$root/env;Z:$root/env/Library/bin"
# Microsoft's runtime comes with conda's Python. A mixture of it and Wine's corrupts the heap.
export WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b"
export KMP_AFFINITY=disabled LC_ALL=C.UTF-8 # Wine 8 lacks a NUMA call that OpenMP would make.
# With a space, a dollar and an accent, which a user's name may have.
export MYLIB_BACKEND=native MYLIB_CACHE_DIR="Z:$root/cache \$é"

# Markers are read for the host, so each dependency is named.
install() {
  "$PYTHON" -m pip install -q --no-compile --no-deps --only-binary=:all: --platform win_amd64 \
    --python-version 3.11 --target "$site" --upgrade "$@"
}
# Python starts only if its streams are pipes, and a process that has crashed lingers.
python() { timeout -s KILL 1800 wine "$root/env/python.exe" "$@" < <(true) 2>&1 | cat; }

if [ ! -e "$root/prefix" ]; then
  command -v wine >/dev/null || apt-get install -y -qq --no-install-recommends wine64 wine
  micromamba create -q -y -r "$root/mamba" -p "$root/env" --platform win-64 --no-pyc \
    --override-channels -c conda-forge python=3.11
  install torch==2.14.1 numpy ninja filelock typing_extensions setuptools sympy 'mpmath<1.4' \
    networkx jinja2 markupsafe fsspec
  mkdir -p "$root/env/Scripts" && cp "$site/bin/ninja.exe" "$root/env/Scripts/"
  wine wineboot --init && wine winecfg -v win10
fi
[ -e "$site/pytest" ] || install pytest pluggy iniconfig packaging pygments colorama hypothesis \
  sortedcontainers attrs safetensors==0.4.3 # Later ones need a DLL that Wine 8 lacks.

mkdir -p "$site/ziglang" && touch "$site/ziglang/__init__.py"
[ -e "$site/ziglang/zig.exe" ] || "$zig" cc -target x86_64-windows-gnu -O2 -s -x c++ \
  -fno-exceptions tests/platforms/zig_under_wine.cpp -o "$site/ziglang/zig.exe"
cat >"$site/ziglang/zig.sh" <<END
#!/bin/bash
unix() { local path=\${1//\\\\//}; path=\${path/#[Zz]:/}; echo "\${path/#[Cc]:/$root/prefix/drive_c}"; }
answer=\$(unix "\$1") && shift 2 && words=()
for word; do case \$word in ?:*) words+=("\$(unix "\$word")") ;; *) words+=("\$word") ;; esac; done
export TMPDIR=/tmp ZIG_GLOBAL_CACHE_DIR=$root/zig ZIG_LOCAL_CACHE_DIR=$root/zig
said=\$("$zig" "\${words[@]}" 2>&1 </dev/null)
printf '%s%s' "\$((\$? != 0))" "\$said" >"\$answer.new" && mv "\$answer.new" "\$answer"
END
chmod +x "$site/ziglang/zig.sh"

python -m mylib build # This includes the check of every operator.
python -m pytest -q -p no:cacheprovider tests/platforms/jobs.py tests/platforms/windows.py
python -m pytest -q -p no:cacheprovider --quick "$@"
