"""The web pages. Importing this package does not import Starlette.

`library` finds runs, `index` reads one a slice at a time, `views` makes what a page shows, and `live` plays
matches. `routes` puts them behind HTTP, `report` puts a run in one file, and `page` joins the assets.
"""
