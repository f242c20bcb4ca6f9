name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    # The oldest glibc here decides where the wheel runs.
    container: nvidia/cuda:13.0.0-devel-ubuntu22.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: test, command: .ci/run }
          - { name: wheel, command: make wheel JOBS=4 }
    steps:
      - run: apt-get update -qq && apt-get install -y -qq git python3-venv python3-dev
      - uses: actions/checkout@v4
      - run: ${{ matrix.command }}
      - if: matrix.name == 'wheel'
        uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
