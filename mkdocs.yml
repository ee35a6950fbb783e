# The site: `zensical build --strict`, or `zensical serve`. See docs/contributing.md.
site_name: arbormcp
site_description: A fast, safe-by-default framework for MCP servers
use_directory_urls: false  # the built site also works from a folder

theme:
  font: false  # no request to a font service
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Recipes:
      - A database with tenants: recipes/database.md
      - A company's front door: recipes/front-door.md
      - A long job: recipes/long-job.md
      - A container behind a proxy: recipes/proxy.md
  - Write a server:
      - Tools, resources and prompts: tools.md
      - Questions and progress: questions.md
      - What each host sees: hosts.md
      - Long jobs and idempotent writes: tasks.md
      - Dependencies: dependencies.md
      - Lifespans, middleware and plugins: plugins.md
      - Choosing and guarding tools: selection.md
      - The toolkit: toolkit.md
      - Testing: testing.md
  - Use what you have:
      - From the official SDK or FastMCP: migrating.md
      - Tools from OpenAPI: openapi.md
      - Gateway and proxy: gateway.md
      - Calling servers: client.md
  - Extensions:
      - HTTP routes: routes.md
      - Apps: apps.md
      - Skills: skills.md
      - Tool search: search.md
  - Run it:
      - Deployment: deployment.md
      - Workers and replicas: scaling.md
      - Audit log, metrics and tracing: observability.md
      - Contracts: contracts.md
  - Who may call:
      - Security: security.md
      - Sign-in: sign-in.md
      - Identity providers: sign-in-providers.md
      - Connected accounts: accounts.md
  - Look up:
      - The command line: cli.md
      - The config file: config-file.md
      - Hosts' files: host-files.md
      - Settings and limits: settings.md
      - Upgrading: upgrading.md
      - Performance: performance.md
  - API reference:
      - Server: reference/server.md
      - Context: reference/context.md
      - Results and errors: reference/results.md
      - Classes and plugins: reference/plugins.md
      - Authentication: reference/auth.md
      - Clients: reference/clients.md
      - Toolkit: reference/toolkit.md
      - compat: reference/compat.md
  - The project:
      - Architecture: architecture.md
      - Contributing: contributing.md
