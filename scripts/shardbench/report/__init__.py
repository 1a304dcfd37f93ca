"""From runs to tables, figures and a page. Never imports torch."""
