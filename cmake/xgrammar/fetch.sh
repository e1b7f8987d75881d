#!/usr/bin/env bash
# Usage: fetch.sh FOLDER
# Unpacks the C++ of XGrammar's source package there. pip finds it in the index that it is set up for, and checks its hash.
set -euo pipefail
here=$(dirname "$0")
mkdir -p "$(dirname "$1")"
work=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf "$work"' EXIT

# An environment of its own, since the system's Python may lack pip, and a build by pip hides it.
unset PYTHONPATH
python3 -m venv "$work/venv"
"$work/venv/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps --no-binary xgrammar \
  --require-hashes -r "$here/requirements.txt" -d "$work"
tar -xzf "$work"/xgrammar-*.tar.gz -C "$work"
rm -rf "$work"/xgrammar-*/{3rdparty/{cpptrace,googletest},cpp/tvm_ffi,assets,docs,python,site,tests,web}
[ -d "$1" ] || mv "$work"/xgrammar-*/ "$1"
