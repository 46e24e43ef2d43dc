<?xml version="1.0" ?>
<!DOCTYPE PubmedArticleSet PUBLIC "-//NLM//DTD PubMedArticle//EN" "absent.dtd">
<PubmedArticleSet>
<PubmedArticle><MedlineCitation><PMID>101</PMID><Article>
<Journal><JournalIssue><PubDate><Year>2019</Year></PubDate></JournalIssue></Journal>
<ArticleTitle>Sleep, light and memory in <i>mice</i></ArticleTitle>
<AuthorList><Author>
  <LastName>Müller</LastName>
  <ForeName>A.</ForeName>
  <Initials>A</Initials><AffiliationInfo><Affiliation>Somewhere</Affiliation></AffiliationInfo>
</Author><Author><LastName>Okafor</LastName><ForeName>N.</ForeName></Author></AuthorList>
</Article></MedlineCitation><PubmedData><ArticleIdList>
<ArticleId IdType="pubmed">101</ArticleId><ArticleId IdType="doi">10.1000/a1</ArticleId>
</ArticleIdList></PubmedData></PubmedArticle>
<PubmedArticle><MedlineCitation><PMID>102</PMID><Article>
<Journal><JournalIssue><PubDate><MedlineDate>2021 May-Jun</MedlineDate></PubDate></JournalIssue></Journal>
<ArticleTitle>Café noise and recall</ArticleTitle>
<AuthorList><Author><CollectiveName>Ito, K.</CollectiveName></Author></AuthorList>
</Article></MedlineCitation></PubmedArticle>
</PubmedArticleSet>
