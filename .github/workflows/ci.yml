name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.versions }} libraries
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", versions: oldest}
          - {python: "3.11", versions: pinned}
          - {python: "3.15", versions: newest}
    env:
      # The runners have no GPU, and little room for CUDA's libraries.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.versions }}
