"""Optional features. Each joins the core through a seam."""
