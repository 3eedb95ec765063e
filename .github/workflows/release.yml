name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag must be the project's version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml

  images:
    needs: version
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        part: [operator, cuda12, cuda13, rocm, cpu]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache
      - name: Build and publish
        env:
          TOKEN: ${{ github.token }}
          PART: ${{ matrix.part }}
        run: |
          echo "$TOKEN" | docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          make push REGISTRY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" PARTS="$PART"

  chart:
    needs: images
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Publish
        env:
          TOKEN: ${{ github.token }}
        run: |
          echo "$TOKEN" | helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          make push REGISTRY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" PARTS=chart
