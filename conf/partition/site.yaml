# A client for each site, named after it.
name: site
