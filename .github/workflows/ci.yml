name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11  # Debian, as root: .ci/run installs Chromium and LaTeX with apt.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
