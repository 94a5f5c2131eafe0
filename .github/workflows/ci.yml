name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    env:
      CONFORMAL_TEST_DATA: /tmp/test-data
    steps:
      - uses: actions/checkout@v4
      - name: Let git read a checkout that another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Fetch the public data sets (CC BY 4.0, UCI Machine Learning Repository)
        run: |
          for archive in 275/bike+sharing+dataset \
                         468/online+shoppers+purchasing+intention+dataset \
                         864/room+occupancy+estimation; do
            curl --fail --silent --show-error --location --retry 3 --output /tmp/data.zip \
              "https://archive.ics.uci.edu/static/public/$archive.zip"
            python -m zipfile --extract /tmp/data.zip "$CONFORMAL_TEST_DATA"
          done
      - run: .ci/run

  # What a newcomer runs, with nothing set up beforehand.
  fresh-clone:
    runs-on: ubuntu-latest
    container: python:3.13-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Let git read a checkout that another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make demo
      - run: make test
