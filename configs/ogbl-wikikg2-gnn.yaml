# Selected on WD50K in this dataset's layout. Not validated on ogbl-wikikg2 itself.
max_nodes: 500
layers: 4
match_validation: false  # OGB allows validation data only for tuning hyperparameters.
focus: 50
similarity_budget: 16384
regressors: 2048
