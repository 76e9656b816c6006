# scripts/docs builds the site with this file, and writes sidebar.yml.
project:
  type: website
  render: ["*.md", "docs/*.md", "nbs/*.ipynb", "nbs/howto/*.ipynb", "nbs/api/*.ipynb", "nbs/api/*/*.ipynb"]

execute:
  enabled: false

format:
  html:
    theme: cosmo
    toc: true
    toc-expand: true
    code-overflow: wrap
    grid:
      body-width: 1000px
    from: markdown+gfm_auto_identifiers+lists_without_preceding_blankline

website:
  title: acd
  sidebar:
    style: docked
    search: true

metadata-files: [sidebar.yml]
