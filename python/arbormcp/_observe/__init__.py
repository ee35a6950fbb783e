"""Shows what happened: the audit log, metrics, spans, the wire's trace, readiness.

`recorder` makes one `record.AuditRecord` of each request that ends, and gives it to
`audit`, `metrics` and `telemetry`. `trace` writes whole messages. `arguments` masks the
secrets in the audit log and the trace, and `outputs` writes their lines. `readiness`
stands alone.
"""
