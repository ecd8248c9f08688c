-- Whether value $3 of label $2, or that user, has a sum on any of the days $1.
SELECT CASE $2::text
    WHEN 'user' THEN EXISTS (SELECT FROM ration.user_spend_by_hour WHERE day = ANY ($1) AND user_id = $3)
    ELSE EXISTS (SELECT FROM ration.label_spend_by_day WHERE day = ANY ($1) AND label = $2 AND value = $3)
END;
