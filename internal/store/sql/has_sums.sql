-- Whether any hour from $1 up to $2 has a sum.
SELECT EXISTS (SELECT FROM ration.total_spend_by_hour WHERE hour >= $1 AND hour < $2);
